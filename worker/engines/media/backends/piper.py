"""Text-to-speech backend for Piper voices: an .onnx file with its .onnx.json in the same directory."""

import json
import wave
from collections.abc import Callable
from pathlib import Path

import onnxruntime
from piper import PiperConfig, PiperVoice, SynthesisConfig

from worker.engines.media import audio
from worker.engines.media.backend_pb2 import ModelOptions, TTSRequest

# OpenAI's API requires a voice, so clients send one of these names. Each of them selects the model's default speaker.
_OPENAI_VOICES = "alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse default"


class Backend:
    def __init__(self, options: ModelOptions) -> None:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = options.Threads
        session = onnxruntime.InferenceSession(options.ModelFile, settings, providers=["CPUExecutionProvider"])
        config = PiperConfig.from_dict(json.loads(Path(f"{options.ModelFile}.json").read_bytes()))
        self._voice = PiperVoice(session=session, config=config)

    def TTS(self, request: TTSRequest, is_active: Callable[[], bool]) -> None:
        config = self._voice.config
        speaker = config.speaker_id_map.get(request.voice)
        if speaker is None and request.voice not in ("", *_OPENAI_VOICES.split()):
            raise ValueError(f"`voice` must be one of: {', '.join(['default', *config.speaker_id_map][:20])}")
        if request.instructions:
            raise ValueError("`instructions` is not supported: a Piper voice has one manner")
        speed = float({entry.key: entry.value for entry in request.params}.get("speed", 1))
        with wave.open(f"{request.dst}.wav", "wb") as file:
            file.setparams((1, 2, config.sample_rate, 0, "NONE", ""))
            for sentence in self._voice.synthesize(request.text, SynthesisConfig(speaker, config.length_scale / speed)):
                file.writeframes(sentence.audio_int16_bytes)
                if not is_active():
                    return
        wav_path, target = Path(f"{request.dst}.wav"), Path(request.dst)
        if target.suffix == ".wav":
            wav_path.rename(target)
        else:
            target.write_bytes(audio.convert_audio(str(wav_path), target.suffix[1:]))
