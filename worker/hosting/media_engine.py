"""A deployment's speech or image backend. Jobs arrive on streams, and their media is passed as private files."""

import contextlib
import functools
import itertools
import math
import os
import socket
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import grpc
import trio
from google.protobuf.json_format import MessageToDict

from p2p.channel import Channel
from p2p.network_errors import NETWORK_ERRORS
from worker.common.errors import ClusterError
from worker.engines.media import protocol
from worker.hardware.memory_tracker import Reservation
from worker.hosting.resources import HostingContext
from worker.processes.children import ChildProcess, spawn_child
from worker.processes.watchdog import PendingWork, WatchdogTimeouts, compute_timeouts
from worker.protocol import backends
from worker.protocol.layout import CPU
from worker.protocol.messages import (
    MAX_MEDIA_BYTES,
    MediaEngineSpec,
    MediaJobRejection,
    MediaJobRequest,
    MediaJobResponse,
    StartEngineRequest,
)

_START_TIMEOUT_SECONDS = 180
_CALL_TIMEOUT_SECONDS = 1800  # the only way to detect a hang in a backend that the user started
_GPU_STEP_SECONDS = 30  # PyTorch queues a whole diffusion step, and then sleeps until the GPU has done it
_FATAL_STATUS_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)


class _CallRejectedError(Exception):
    """The backend rejected a call, but is still healthy."""


class MediaEngine:
    def __init__(
        self,
        resources: HostingContext,
        request: StartEngineRequest,
        spec: MediaEngineSpec,
        reservation: Reservation,
        directory: Path,
    ) -> None:
        self._resources = resources
        self._request = request
        self._spec = spec
        self._reservation = reservation
        self._directory = directory
        self._active_call_count = self._finished_call_count = 0
        self._job_ids = itertools.count()
        self._model = str(directory / "model" / spec.model) if spec.files else spec.model

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[trio.abc.Stream]:
        """Yield a stream that accepts one job. Exiting the context cancels the job."""
        client_stream, server_stream = map(trio.SocketStream, trio.socket.socketpair())
        scope = trio.CancelScope()
        self._nursery.start_soon(self._serve_job, server_stream, scope)
        self._reservation.stats.load_meter.set_busy(scope, is_busy=True)
        try:
            async with client_stream:
                yield client_stream
        finally:
            self._reservation.stats.load_meter.set_busy(scope, is_busy=False)
            scope.cancel()

    async def run(self, task_status: trio.TaskStatus[dict[str, bool]]) -> None:
        resources, spec, device = self._resources, self._spec, self._request.layout.output_device
        address, command = self._get_address_and_command()
        async with contextlib.AsyncExitStack() as stack:
            self._channel = stack.enter_context(grpc.insecure_channel(address, options=_build_channel_options()))
            child = None
            if command:
                env = resources.devices.build_device_env(device) | ({"HF_HUB_OFFLINE": "1"} if spec.files else {})
                child = await stack.enter_async_context(spawn_child(command, env, spec.backend))
                self._reservation.children.append(child)
            else:
                stack.push_async_callback(self._free_model)
            self._nursery = await stack.enter_async_context(trio.open_nursery())
            if child:
                self._nursery.start_soon(child.supervise, functools.partial(self._get_activity, device))
                self._nursery.start_soon(self._enforce_memory_limit, child)
            await self._load_model(device)
            task_status.started({})
            await trio.sleep_forever()

    def _get_activity(self, device: str) -> PendingWork | None:
        """Return the pending work for the watchdog. A job's duration is unknown, so only an idle backend times out."""
        idle_timeout = compute_timeouts(_GPU_STEP_SECONDS, on_gpu=device != CPU).idle_seconds
        return (
            PendingWork(self._finished_call_count, lambda: WatchdogTimeouts(idle_timeout, math.inf))
            if self._active_call_count
            else None
        )

    def _get_address_and_command(self) -> tuple[str, list[str] | None]:
        """Return the backend's address and its start command. The command is None if the user runs the backend."""
        target = self._resources.external_backends.get(self._spec.backend)
        if target is None:
            address = f"unix:{self._directory / 'backend.sock'}"
            return address, [
                sys.executable,
                "-m",
                "worker.engines.media.backends",
                self._spec.backend,
                "--addr",
                address,
            ]
        if "/" not in target and not os.path.exists(target):
            return target, None
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address = f"127.0.0.1:{listener.getsockname()[1]}"
        return address, [os.path.abspath(target), "--addr", address]

    async def _load_model(self, device: str) -> None:
        options = {"Model": self._model, "ModelFile": self._model, "ModelPath": str(self._directory / "model")}
        device_options = {"Threads": self._resources.devices.threads, "CUDA": device.startswith("CUDA")}
        try:
            await self._call_backend("Health", {}, _START_TIMEOUT_SECONDS if self._reservation.children else 5)
            await self._call_backend("LoadModel", {**options, **self._spec.options, **device_options})
        except _CallRejectedError as error:
            raise ClusterError(f"{self._spec.backend} cannot load the model: {error}") from None

    async def _free_model(self) -> None:
        with trio.CancelScope(shield=True), contextlib.suppress(ClusterError, _CallRejectedError):
            await self._call_backend("Free", {}, 5)

    async def _enforce_memory_limit(self, child: ChildProcess) -> None:
        """Grow the estimated reservation to the backend's actual RAM use. Raise if that exceeds --memory."""
        while True:
            await trio.sleep(1)
            self._resources.memory_tracker.grow_reservation(self._reservation, CPU, child.get_private_bytes())

    async def _call_backend(
        self, method: str, fields: dict[str, Any], timeout_seconds: float = _CALL_TIMEOUT_SECONDS
    ) -> Any:
        request_type, response_type = protocol.METHODS[method]
        stub = self._channel.unary_unary(
            f"/{protocol.SERVICE}/{method}", request_type.SerializeToString, response_type.FromString
        )
        future = stub.future(request_type(**fields), timeout=timeout_seconds, wait_for_ready=method == "Health")
        self._active_call_count += 1
        try:
            result = await trio.to_thread.run_sync(future.result, abandon_on_cancel=True)
        except grpc.RpcError as error:
            if error.code() not in _FATAL_STATUS_CODES:
                raise _CallRejectedError(error.details()) from None
            # If the backend has died, this gives `supervise` time to raise a better error, which quotes its output.
            await trio.sleep(0.5 if self._reservation.children else 0)
            raise ClusterError(f"{self._spec.backend} does not answer: {error.details()}") from None
        finally:
            self._active_call_count -= 1
            self._finished_call_count += 1
            future.cancel()
        if not getattr(result, "success", True):
            raise _CallRejectedError(result.message)
        return result

    async def _serve_job(self, stream: trio.abc.Stream, scope: trio.CancelScope) -> None:
        channel, path = Channel(stream, MAX_MEDIA_BYTES), self._directory / f"job{next(self._job_ids)}"
        async with stream:
            with scope, contextlib.suppress(*NETWORK_ERRORS):
                try:
                    await channel.send(await self._run_job(await channel.receive(MediaJobRequest), path))
                except _CallRejectedError as error:
                    await channel.send(MediaJobRejection(str(error)))
                finally:
                    for job_file in self._directory.glob(f"{path.name}.*"):
                        job_file.unlink()

    async def _run_job(self, job: MediaJobRequest, stem: Path) -> MediaJobResponse:
        # The built-in speech backend encodes according to the file's suffix, which avoids starting a converter.
        native_format = self._spec.backend not in self._resources.external_backends and job.audio_format
        path = trio.Path(stem.with_suffix(".png" if job.method == "GenerateImage" else f".{native_format or 'wav'}"))
        fields = {**job.fields, "dst": str(path)}
        if job.method == "AudioTranscription":
            await path.write_bytes(job.media)
            result = await self._call_backend(job.method, fields | {"threads": self._resources.devices.threads})
            return MediaJobResponse(MessageToDict(result, always_print_fields_with_no_presence=True), b"")
        await self._call_backend(job.method, fields | ({"model": self._model} if job.method == "TTS" else {}))
        if not await path.exists():
            raise _CallRejectedError("the backend wrote no file. It must share this worker's temporary directory")
        if not native_format and job.audio_format not in (None, "wav"):
            command = [sys.executable, "-m", "worker.engines.media.audio", str(path), str(job.audio_format)]
            env = self._resources.devices.env
            process = await trio.run_process(command, env=env, capture_stdout=True, capture_stderr=True, check=False)
            if process.returncode:
                raise _CallRejectedError(
                    f"it cannot make {job.audio_format}; ask for wav. {backends.format_install_hint('piper')}"
                )
            return MediaJobResponse({}, process.stdout)
        return MediaJobResponse({}, await path.read_bytes())


def _build_channel_options() -> list[tuple[str, int]]:
    """Return gRPC options that disable HTTP proxies, and retry often to connect soon after the backend starts."""
    backoff_options = [(f"grpc.{name}_reconnect_backoff_ms", 100) for name in ("initial", "max")]
    return [*backoff_options, ("grpc.enable_http_proxy", 0)]
