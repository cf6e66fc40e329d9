"""Converts a backend's transcript to each of OpenAI's response formats."""

from typing import Any

from coordinator.api.openai.protocol import TranscriptionResponse


def _format_timestamp(seconds: float, separator: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{separator}{milliseconds % 1000:03}"


def format_transcript(result: dict[str, Any], output_format: str) -> TranscriptionResponse | str:
    text: str = result["text"].strip()
    segments = [segment | {key: int(segment[key]) / 1e9 for key in ("start", "end")} for segment in result["segments"]]
    if output_format == "json":
        return TranscriptionResponse(text)
    if output_format == "verbose_json":
        duration = result["duration"] or max((segment["end"] for segment in segments), default=0)
        return TranscriptionResponse(text, "transcribe", result["language"], duration, segments)
    if output_format == "text":
        return text + "\n"
    separator = "," if output_format == "srt" else "."
    cues = []
    for number, segment in enumerate(segments, 1):
        start, end = (_format_timestamp(segment[key], separator) for key in ("start", "end"))
        cues.append(f"{number}\n{start} --> {end}\n{segment['text'].strip()}\n")
    return "\n".join(cues if output_format == "srt" else ["WEBVTT\n", *cues])
