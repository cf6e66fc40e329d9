"""The commands that download models, against a fake Hugging Face Hub on loopback."""

import base64
import contextlib
import json
import os
import select
import socket
import socketserver
import threading

import gguf
import numpy as np
import pytest

from tests.support import tiny_models
from tests.support.client_helpers import SMALL_CONTEXT_FLAGS, build_chat_request, complete_chat, get_client, run_cli
from tests.support.fake_hub import open_hub
from tests.support.harness import allocate_port, wait_until

pytestmark = pytest.mark.full


@pytest.fixture
def hub(harness):
    with open_hub() as server:
        server.env = {
            "HF_ENDPOINT": server.url,
            "HF_HOME": str(harness.directory / "hf"),
            "HF_HUB_CACHE": str(harness.directory / "hf" / "hub"),
            "LOCALAI_CACHE_DIR": str(harness.directory / "cache"),
            "LOCALAI_RUNTIME_DIR": str(harness.runtime),
        }
        # `pull` tries this address until a coordinator stores its own.
        (harness.directory / "main").mkdir()
        (harness.directory / "main" / "address").write_text(f"http://127.0.0.1:{allocate_port()}")
        options = ("--models-path", harness.directory / "models", "--data-dir", harness.directory / "main")
        server.pull_model = lambda name="o/r", **env: run_cli(
            "coordinator", "pull", name, *options, env=os.environ | server.env | env
        )
        yield server


def write_projector(path, side):
    """Write a Gemma 3 projector for the tiny models that encodes any image as `side` ** 2 tokens. Return its bytes."""
    width, patch, pooling = 32, 4, 4
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_string("clip.projector_type", "gemma3")
    sizes = {"embedding_length": width, "feed_forward_length": width, "block_count": 1, "attention.head_count": 1}
    sizes |= {"projection_dim": tiny_models.WIDTH, "patch_size": patch, "image_size": side * pooling * patch}
    for key, size in sizes.items():
        writer.add_uint32(f"clip.vision.{key}", size)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    for key in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{key}", [0.5] * 3)
    shapes = {f"v.blk.0.{name}": (width, width) for name in ("attn_q", "attn_k", "attn_v", "attn_out")}
    shapes |= {"v.blk.0.ffn_up": (width, width), "v.blk.0.ffn_down": (width, width)}
    shapes |= dict.fromkeys(("v.blk.0.ln1", "v.blk.0.ln2", "mm.soft_emb_norm"), (width,))
    shapes |= {"v.patch_embd": (width, 3, patch, patch), "v.position_embd": ((side * pooling) ** 2, width)}
    for name, shape in (shapes | {"mm.input_projection": (width, tiny_models.WIDTH)}).items():
        writer.add_tensor(f"{name}.weight", np.full(shape, 0.01, np.float32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path.read_bytes()


def test_model_uses_projector_from_its_repo(harness, hub, tiny_model):
    sides = {"one": 1, "two": 2, "named": 3, "described": 4}
    for name, side in sides.items():
        projector = write_projector(harness.directory / "projector", side)
        hub.repos[f"o/{name}"] = {f"{name}.gguf": tiny_model.read_bytes(), "mmproj-F16.gguf": projector}
    assert [hub.pull_model(f"o/{name}").stdout for name in ("one", "two")] == ["one\n", "two\n"]
    (harness.directory / "models" / "described.yaml").write_text("parameters:\n  model: o/described")
    server = harness.start_coordinator("o/named", *SMALL_CONTEXT_FLAGS, **hub.env).wait_ready()
    wait_until(lambda: {model.id for model in get_client(server).models.list()} == sides.keys())
    image = base64.b64encode(b"P6 2 2 255 " + bytes(range(12))).decode()
    content = [{"type": "image_url", "image_url": {"url": f"data:image/x-portable-pixmap;base64,{image}"}}]
    responses = {
        name: get_client(server).chat.completions.create(**build_chat_request(content, 1, name)) for name in sides
    }
    assert len({responses[name].usage.prompt_tokens - side**2 for name, side in sides.items()}) == 1


def test_pull_warns_when_model_exceeds_memory(harness, hub):
    hub.files, hub.sizes = {"m.gguf": b"x"}, {"m.gguf": 1 << 50}
    harness.start_coordinator("--memory", "1GiB", **hub.env).wait_ready().wait_live("main")
    message = hub.pull_model().stderr
    assert "the running cluster has 1.0 GiB" in message and "m needs 1048576.0 GiB of disk" in message


class SocksProxyHandler(socketserver.BaseRequestHandler):
    """A SOCKS 5 proxy that connects to the fake hub, regardless of the requested IPv4 address."""

    def handle(self):
        self.request.recv(3, socket.MSG_WAITALL)
        self.request.sendall(b"\5\0")
        self.server.ports.append(int.from_bytes(self.request.recv(10, socket.MSG_WAITALL)[8:]))
        self.request.sendall(b"\5\0\0\1" + bytes(6))
        with socket.create_connection(self.server.hub.server_address) as hub, contextlib.suppress(ConnectionError):
            peers = {hub: self.request, self.request: hub}
            while data := (ready := select.select(list(peers), [], [])[0][0]).recv(1 << 16):
                peers[ready].sendall(data)


@pytest.mark.parametrize("scheme", ["socks5", "socks"])
def test_download_through_socks_proxy(hub, tiny_model, monkeypatch, scheme):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    hub.files = {"m.gguf": tiny_model.read_bytes()}
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), SocksProxyHandler) as proxy:
        proxy.hub, proxy.ports = hub, []
        threading.Thread(target=proxy.serve_forever, args=(0.02,)).start()
        try:
            result = hub.pull_model(all_proxy=f"{scheme}://127.0.0.1:{proxy.server_address[1]}")
        finally:
            proxy.shutdown()
    assert result.stdout == "m\n", result.stderr
    assert proxy.ports == [hub.server_port] * len(hub.requests)


def test_pulled_multipart_model_serves_offline(harness, hub):
    tiny_models.write_model(harness.directory / "m-Q4_K_M.gguf", parts=2)
    hub.files = {f"sub/{path.name}": path.read_bytes() for path in harness.directory.glob("*.gguf")} | {
        "m-Q8_0.gguf": b"x"
    }
    assert hub.pull_model().stdout == "m-Q4_K_M\n"
    assert len(hub.served) == len(list((harness.directory / "models").iterdir())) == 2
    hub.files = {}
    server = harness.start_coordinator("o/r", *SMALL_CONTEXT_FLAGS, **hub.env).wait_ready()
    assert complete_chat(server, model="r") == complete_chat(server, model="m-Q4_K_M")


def test_interrupted_download_resumes(harness, hub):
    hub.files = {"m.gguf": tiny_models.write_model(harness.directory / "m.gguf", hidden=3000).read_bytes()}
    hub.interrupt_after(15_000_000)
    assert hub.pull_model().returncode == 1
    hub.gated = False
    assert hub.pull_model().returncode == 0
    assert hub.served[-1][1] == 15_000_000
    assert (harness.directory / "models" / "m.gguf").read_bytes() == hub.files["m.gguf"]


def test_pull_error_messages(hub, tiny_model):
    hub.files, hub.gated = {"m.gguf": tiny_model.read_bytes()}, True
    assert "is gated" in hub.pull_model().stderr
    hub.transform_body = lambda body: body[:-1] + b"?"
    assert "wrong checksum" in hub.pull_model(HF_TOKEN="hf_key").stderr
    hub.transform_body = lambda body: body
    assert hub.pull_model(HF_TOKEN="hf_key").returncode == 0
    assert "neither a file here nor a repo" in hub.pull_model("x/y").stderr


@pytest.mark.parametrize(
    ("config", "size", "reason"),
    [
        ({"architectures": ["Qwen2ForCausalLM"]}, 1, "architecture is Qwen2ForCausalLM"),
        ({"architectures": ["LlamaForCausalLM"]}, 1, "tokenizer"),
        ({"architectures": ["LlamaForCausalLM"], "rope_scaling": {"factor": 8}}, 1, "rope_scaling"),
        ({"architectures": ["LlamaForCausalLM"]}, 16 << 30, "16.0 GiB are over the limit"),
    ],
)
def test_unsupported_import_skips_weights(hub, config, size, reason):
    hub.files = {"config.json": json.dumps(config).encode(), "tokenizer.json": b"{}", "model.safetensors": b"x"}
    hub.sizes = {"model.safetensors": size}
    message = hub.pull_model().stderr
    assert reason in message and "Name a GGUF" in message
    assert ("model.safetensors", 0) not in hub.served
