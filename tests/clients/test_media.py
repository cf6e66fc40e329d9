"""Tests text to speech, transcription and image generation on a remote worker."""

import base64
import difflib
import io
import json
import re
import sys
import wave
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import yaml

from coordinator.models.hub import client
from coordinator.models.source import parse_source
from tests.support.client_helpers import complete_chat, get_client, get_reservations, list_child_processes
from tests.support.harness import ManagedProcess, allocate_port, wait_until
from tests.support.media_models import PIPER, WHISPER, write_tiny_pipeline

pytestmark = pytest.mark.full

SENTENCE = "the weather is lovely today so we will walk to the river"


def write_model_config(harness, name, backend, model, **settings):
    config = {"name": name, "backend": backend, "parameters": {"model": str(model)}, **settings}
    (harness.directory / "models" / f"{name}.yaml").write_text(yaml.safe_dump(config))


def normalize_text(text):
    return " ".join(re.findall("[a-z]+", text.lower()))


def test_piper_whisper_round_trip(harness):
    write_model_config(harness, "voice", "piper", PIPER)
    write_model_config(harness, "ears", "whisper", WHISPER)
    server = harness.start_coordinator("voice.yaml", "ears.yaml", "--no-worker", "--recovery-timeout", 300)
    wait_until(lambda: 'pip install \\".[piper]\\"' in server.http.get("/readyz").text, 200)
    worker = harness.start_worker("a")
    audio = get_client(server.wait_ready()).audio

    def create_speech(_=None, form="wav", text=SENTENCE, **options):
        return audio.speech.create(model="voice", voice="alloy", input=text, response_format=form, **options).content

    def get_duration(data):
        with wave.open(io.BytesIO(data)) as file:
            return file.getnframes() / file.getframerate()

    def transcribe_audio(data, **options):
        return audio.transcriptions.create(model="ears", file=("sound", data), **options)

    with ThreadPoolExecutor(5) as pool:
        clips = [*map(create_speech, range(20)), *pool.map(create_speech, range(5))]
    assert all(2 < get_duration(data) < 6 for data in clips)
    assert get_duration(create_speech(speed=2)) < 0.8 * get_duration(clips[0])
    assert len(worker.list_children()) == 2 and not server.list_children()
    for data in (clips[-1], *(create_speech(form=form) for form in ("mp3", "opus", "aac", "flac"))):
        # Piper's output is not deterministic, and Whisper may transcribe "weather" as "whether".
        assert difflib.SequenceMatcher(None, SENTENCE, normalize_text(transcribe_audio(data).text)).ratio() > 0.8
    assert 2 < len(create_speech(form="pcm")) / 48000 < 6
    assert transcribe_audio(clips[0], response_format="srt").startswith("1\n00:00:00,000 --> 00:00:0")
    transcript = transcribe_audio(
        create_speech(text="".join(f"Room {number} has a view of the river. " for number in range(20))),
        response_format="verbose_json",
    )
    assert transcript.duration > 31 and transcript.segments[-1].end > 30

    for send_invalid, param in (
        (lambda: transcribe_audio(b"not sound"), "file"),
        (lambda: create_speech(instructions="Whisper."), "instructions"),
    ):
        with pytest.raises(openai.BadRequestError, match=param):
            send_invalid()
    for child in worker.list_children():
        child.kill()
    assert get_duration(create_speech()) > 2


def test_models_swap_on_memory_limited_worker(harness, model):
    from PIL import Image

    write_model_config(harness, "draws", "diffusers", write_tiny_pipeline(harness.directory / "pipeline"), step=2)
    write_model_config(harness, "text", "llama-cpp", model, context_size=2048)
    server = harness.start_coordinator("--no-worker", "--watchdog-idle", "--watchdog-idle-timeout", "3s")
    worker = harness.start_worker("a", "--memory", "1700MiB")
    server.wait_live("a")

    def generate_image():
        (image,) = (
            get_client(server).images.generate(model="draws", prompt="a cat", size="64x32", extra_body={"seed": 1}).data
        )
        assert get_reservations(server) == [("a", "draws")] and len(worker.list_children()) == 1
        return base64.b64decode(image.b64_json)

    text, image = complete_chat(server, model="text"), generate_image()
    assert Image.open(io.BytesIO(image)).size == (64, 32)
    assert complete_chat(server, model="text") == text and get_reservations(server) == [("a", "text")]
    wait_until(lambda: not list_child_processes(harness))
    assert generate_image() == image
    with pytest.raises(openai.BadRequestError, match="draws is a model for image"):
        complete_chat(server, model="draws")


@pytest.mark.parametrize("started_by", ["worker", "user"])
def test_external_backend_by_script_or_address(harness, started_by):
    script, address = harness.directory / "run.sh", f"127.0.0.1:{allocate_port()}"
    script.write_text(f'#!/bin/sh\n{sys.executable} -m worker.engines.media.backends piper "$@"\n')
    script.chmod(0o755)
    voice = client.fetch_model(parse_source(PIPER, harness.directory))
    if started_by == "user":
        harness.spawn(ManagedProcess, "backend", [script, "--addr", address])
    write_model_config(harness, "voice", "theirs", voice)
    server = harness.start_coordinator(
        EXTERNAL_GRPC_BACKENDS=f"theirs:{script if started_by == 'worker' else address}"
    ).wait_ready()
    speech = get_client(server).audio.speech.create(model="voice", voice="alloy", input="Hello.", response_format="wav")
    assert speech.content.startswith(b"RIFF") and len(speech.content) > 10_000
    assert (
        get_client(server).audio.speech.create(model="voice", voice="alloy", input="Hello.").content.startswith(b"ID3")
    )


def test_child_processes_get_no_secrets(harness):
    """The audio encoder exits too soon to be inspected, so every Python child process records its own environment."""
    (harness.directory / "sitecustomize.py").write_text(
        "import json, os, sys\n"
        f"with open({str(harness.directory / 'children')!r}, 'a') as file:\n"
        "    print(json.dumps([sys.orig_argv[2], dict(os.environ)]), file=file)\n"
    )
    script = harness.directory / "run.sh"
    script.write_text(f'#!/bin/sh\n{sys.executable} -m worker.engines.media.backends piper "$@"\n')
    script.chmod(0o755)
    write_model_config(harness, "ours", "piper", PIPER)
    write_model_config(harness, "theirs", "theirs", client.fetch_model(parse_source(PIPER, harness.directory)))
    server = harness.start_coordinator("ours.yaml", "theirs.yaml", "--no-worker")
    names = ("LOCALAI_TOKEN", "LOCALAI_P2P_TOKEN", "P2P_TOKEN", "TOKEN", "LOCALAI_API_KEY", "API_KEY", "HF_TOKEN")
    secrets = dict.fromkeys(names, "hush-hush")
    harness.start_worker(
        "a", "--external-grpc-backends", f"theirs:{script}", PYTHONPATH=str(harness.directory), **secrets
    )
    for model in ("ours", "theirs"):
        speech = get_client(server.wait_ready()).audio.speech.create(model=model, voice="alloy", input="Hello.")
        assert speech.content.startswith(b"ID3")
    started = [json.loads(line) for line in (harness.directory / "children").read_text().splitlines()]
    programs = [program for program, _ in started]
    assert (programs.count("worker.engines.media.backends"), programs.count("worker.engines.media.audio")) == (2, 1)
    assert [program for program, env in started if "hush-hush" in env.values()] == ["tests.support.launch"], (
        "only the worker process may have the secrets"
    )
