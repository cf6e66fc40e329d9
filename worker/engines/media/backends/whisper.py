"""Transcription backend for Whisper models in Transformers format, such as openai/whisper-small."""

import os
from collections.abc import Callable
from typing import Any

import av
import numpy as np
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from worker.engines.media import audio
from worker.engines.media.backend_pb2 import ModelOptions, TranscriptRequest
from worker.engines.media.backends import torch_device

_SAMPLE_RATE = 16000
_WINDOW_SECONDS = 30
_MAX_SECONDS = 2 * 3600


class Backend:
    def __init__(self, options: ModelOptions) -> None:
        if not os.path.isdir(options.ModelFile):
            raise ValueError("this backend does not read whisper.cpp's files. Name a repo such as openai/whisper-small")
        self._device, self._dtype = torch_device.select_device(options)
        self._processor: Any = WhisperProcessor.from_pretrained(options.ModelFile)
        model: Any = WhisperForConditionalGeneration.from_pretrained(options.ModelFile, use_safetensors=True)
        self._model = model.to(self._device, self._dtype)

    def AudioTranscription(self, request: TranscriptRequest, is_active: Callable[[], bool]) -> dict[str, Any]:
        samples = _decode_audio(request.dst)
        duration = len(samples) / _SAMPLE_RATE
        long_form_options = {"truncation": False, "padding": "longest"} if duration > _WINDOW_SECONDS else {}
        inputs = self._processor(
            samples, sampling_rate=_SAMPLE_RATE, return_tensors="pt", return_attention_mask=True, **long_form_options
        )
        options: dict[str, Any] = {
            "return_timestamps": True,
            "return_segments": True,
            "temperature": request.temperature,
        }
        if getattr(self._model.generation_config, "is_multilingual", False):
            options |= {"task": "transcribe", "language": request.language or None}
        if request.prompt:
            options["prompt_ids"] = self._processor.get_prompt_ids(request.prompt, "pt").to(self._device)

        def raise_if_cancelled(_: object) -> None:
            if not is_active():
                raise InterruptedError

        with torch.inference_mode():
            inputs = inputs.to(self._device, self._dtype)
            result = self._model.generate(**inputs, **options, monitor_progress=raise_if_cancelled)
        segments = [
            {
                "id": index,
                "start": int(float(segment["start"]) * 1e9),
                "end": int(min(float(segment["end"]), duration) * 1e9),
                "text": self._processor.decode(segment["tokens"], skip_special_tokens=True),
            }
            for index, segment in enumerate(result["segments"][0])
        ]
        text = "".join(segment["text"] for segment in segments).strip()
        return {"segments": segments, "text": text, "language": request.language, "duration": duration}


def _decode_audio(path: str) -> Any:
    chunks: list[Any] = [np.zeros(1, np.float32)]
    sample_count = 0
    try:
        for frame in audio.decode_frames(path, "flt", _SAMPLE_RATE):
            chunks.append(frame.to_ndarray().ravel())
            if (sample_count := sample_count + frame.samples) > _MAX_SECONDS * _SAMPLE_RATE:
                raise OverflowError(f"`file` is longer than the limit of {_MAX_SECONDS // 3600} hours")
    except av.FFmpegError, IndexError:
        raise ValueError("`file` is not audio in a known format: wav, mp3, ogg, flac, aac, m4a, mp4 or webm") from None
    return np.concatenate(chunks)
