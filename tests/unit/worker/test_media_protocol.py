"""Tests of the media backends' gRPC protocol. Run as a module, this file regenerates the code from backend.proto."""

import pytest

from tests.support.paths import ROOT
from worker.engines.media.backend_pb2 import ModelOptions, TranscriptResult, TTSRequest


def generate_code(output_dir):
    from grpc_tools import protoc  # not installed for `make test`, because it has no wheel for Python 3.15

    source = ROOT / "worker/engines/media/backend.proto"
    assert (
        protoc.main(["protoc", f"-I{ROOT}", f"--python_out={output_dir}", f"--pyi_out={output_dir}", str(source)]) == 0
    )


@pytest.mark.full
def test_generated_code_is_current(tmp_path):
    generate_code(tmp_path)
    for name in ("worker/engines/media/backend_pb2.py", "worker/engines/media/backend_pb2.pyi"):
        assert (ROOT / name).read_text() == (tmp_path / name).read_text(), (
            "run `python -m tests.unit.worker.test_media_protocol`"
        )


def test_field_numbers_match_localai():
    request = TTSRequest(text="a", dst="b", params=[{"key": "k", "value": "v"}])
    assert request.SerializeToString() == b"\x0a\x01a\x1a\x01b\x3a\x06\x0a\x01k\x12\x01v"
    assert ModelOptions(ModelFile="m", CUDA=True).SerializeToString() == b"\xaa\x01\x01m\xe0\x01\x01"
    assert TranscriptResult.FromString(b"\x0a\x05\x18\x07\x22\x01x\x12\x01y").segments[0].end == 7


if __name__ == "__main__":
    generate_code(ROOT)
