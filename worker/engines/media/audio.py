"""Audio conversion with FFmpeg's libraries. Run as a module with FILE and FORMAT, it writes to standard output."""

import io
import sys
from collections.abc import Iterator

import av

_ENCODINGS = {  # OpenAI's formats: container, codec, sample rate
    "mp3": ("mp3", "libmp3lame", 24000),
    "opus": ("ogg", "libopus", 24000),
    "aac": ("adts", "aac", 24000),
    "flac": ("flac", "flac", 24000),
    "pcm": ("s16le", "pcm_s16le", 24000),
}
# Only these formats are read. FFmpeg also accepts playlists, which could make it read other files or the network.
_SAFE_INPUT_OPTIONS = {
    "format_whitelist": "wav,mp3,ogg,flac,aac,mov,mp4,m4a,matroska,webm,aiff",
    "protocol_whitelist": "file",
}


def decode_frames(path: str, sample_format: str, sample_rate: int) -> Iterator[av.AudioFrame]:
    """Decode the audio file at `path` into mono frames with `sample_format` and `sample_rate`."""
    resampler = av.AudioResampler(sample_format, "mono", sample_rate)
    with av.open(path, options=_SAFE_INPUT_OPTIONS) as source:
        for frame in source.decode(audio=0):
            yield from resampler.resample(frame)
    yield from resampler.resample(None)


def convert_audio(path: str, encoding: str) -> bytes:
    container, codec, sample_rate = _ENCODINGS[encoding]
    result = io.BytesIO()
    with av.open(result, "w", format=container) as target:
        stream = target.add_stream(codec, sample_rate, layout="mono")
        assert isinstance(stream, av.AudioStream)
        for frame in [*decode_frames(path, "s16", sample_rate), None]:
            target.mux(stream.encode(frame))
    return result.getvalue()


if __name__ == "__main__":
    sys.stdout.buffer.write(convert_audio(*sys.argv[1:3]))
