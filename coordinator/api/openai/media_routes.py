"""The routes for text to speech, transcription and image generation."""

import base64
import random
import time
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.datastructures import UploadFile
from starlette.responses import PlainTextResponse

from coordinator.api.http.openapi import describe_body
from coordinator.api.http.request_body import read_form, read_json_body, validate_body
from coordinator.api.http.request_memory import RequestMemory
from coordinator.api.http.request_schemas import ModelRequest
from coordinator.api.http.streaming_response import Emit, StreamingResponse, make_json_response
from coordinator.api.model_names import find_model
from coordinator.api.openai import protocol, transcripts
from coordinator.api.openai.protocol import GeneratedImage
from coordinator.deployments.deployment import Deployment
from coordinator.errors import make_invalid_error, make_unsupported_error
from coordinator.models.model import MediaModel
from coordinator.scheduling.scheduler import Scheduler
from coordinator.serving.metrics import Metrics
from coordinator.serving.request_forwarder import run_with_recovery
from p2p.channel import Channel
from worker.protocol.messages import MAX_MEDIA_BYTES, MediaJobRejection, MediaJobRequest, MediaJobResponse

_AUDIO_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg", "aac": "audio/aac", "flac": "audio/flac", "wav": "audio/wav"}
_DEFAULT_VALUES = (None, False, "auto", "audio", "standard", "png", "opaque")
_UNSUPPORTED_PARAMETERS = (
    "stream",
    "stream_format",
    "quality",
    "style",
    "background",
    "output_format",
    "chunking_strategy",
    "include[]",
)


def create_media_router(scheduler: Scheduler, metrics: Metrics) -> APIRouter:
    router = APIRouter(tags=["Speech and images"])
    memory = RequestMemory()

    async def find_media_model(request: ModelRequest, kind: str) -> MediaModel:
        for name, value in (request.model_extra or {}).items():
            if name in _UNSUPPORTED_PARAMETERS and value not in (*_DEFAULT_VALUES, "false"):
                raise make_unsupported_error(name, "the backends have no such option")
        model = await find_model(scheduler, request.model)
        if not isinstance(model, MediaModel) or model.kind not in (kind, "media"):
            raise make_invalid_error(f"{model.name} is a model for {model.kind}, not for {kind}.", "model")
        return model

    def run_jobs(
        request: Request,
        model: MediaModel,
        jobs: list[MediaJobRequest],
        make_response: Callable[[list[MediaJobResponse]], Response],
    ) -> Response:
        def make_job_runner(job: MediaJobRequest) -> Callable[[Deployment], Awaitable[MediaJobResponse]]:
            async def run_job(deployment: Deployment) -> MediaJobResponse:
                async with deployment.open_head_stream() as stream:
                    channel = Channel(stream, MAX_MEDIA_BYTES)
                    await channel.send(job)
                    result: MediaJobResponse | MediaJobRejection = await channel.receive(
                        MediaJobResponse | MediaJobRejection
                    )
                if isinstance(result, MediaJobRejection):
                    raise make_invalid_error(f"{model.name}: {result.reason}")
                return result

            return run_job

        async def produce_response(_: Emit) -> Response:
            caller, size = request.state.caller, sum(len(job.media) for job in jobs)
            with memory.reserve(model, caller.owner, size), metrics.track_request(model.name, caller) as sample:
                return make_response(
                    [
                        await run_with_recovery(scheduler, model.name, sample.record, make_job_runner(job))
                        for job in jobs
                    ]
                )

        return StreamingResponse(produce_response)

    @router.post(
        "/v1/audio/speech", summary="Speak a text", name="speech", openapi_extra=describe_body(protocol.SpeechRequest)
    )
    async def create_speech(request: Request) -> Response:
        body = await read_json_body(request, protocol.SpeechRequest)
        model, audio_format = await find_media_model(body, "speech"), body.response_format or "mp3"
        fields: dict[str, Any] = {"text": body.input, "voice": body.voice or model.config.voice}
        fields |= {"instructions": body.instructions, "language": body.language}
        if body.speed not in (None, 1):
            fields["params"] = [{"key": "speed", "value": str(body.speed)}]
        job = MediaJobRequest("TTS", fields, audio_format=audio_format)
        media_type = _AUDIO_TYPES.get(audio_format, "audio/pcm")
        return run_jobs(request, model, [job], lambda results: Response(results[0].media, media_type=media_type))

    @router.post(
        "/v1/audio/transcriptions",
        summary="Write down what is said",
        name="transcription",
        openapi_extra=describe_body(protocol.TranscriptionRequest, "multipart/form-data"),
    )
    async def create_transcription(request: Request) -> Response:
        async with read_form(request) as form:
            form_fields = {
                name: await value.read() if isinstance(value, UploadFile) else value
                for name, value in form.multi_items()
            }
            if "word" in form.getlist("timestamp_granularities[]"):
                raise make_unsupported_error("timestamp_granularities", "times are given for segments")
        body = validate_body(form_fields, protocol.TranscriptionRequest, strict=False)
        fields = {"language": body.language, "prompt": body.prompt, "temperature": body.temperature}

        def make_response(results: list[MediaJobResponse]) -> Response:
            transcript = transcripts.format_transcript(results[0].fields, body.response_format)
            return PlainTextResponse(transcript) if isinstance(transcript, str) else make_json_response(transcript)

        model = await find_media_model(body, "transcription")
        return run_jobs(request, model, [MediaJobRequest("AudioTranscription", fields, body.file)], make_response)

    @router.post(
        "/v1/images/generations",
        summary="Make images",
        name="images",
        openapi_extra=describe_body(protocol.ImageRequest),
    )
    async def create_images(request: Request) -> Response:
        body = await read_json_body(request, protocol.ImageRequest)
        model = await find_media_model(body, "image")
        positive, _, negative = body.prompt.partition("|")  # as in LocalAI
        width, height = (0, 0) if body.size in (None, "auto") else map(int, str(body.size).split("x"))
        if max(width, height) > protocol.MAX_IMAGE_SIDE:
            raise make_invalid_error(f"`size` is over the limit of {protocol.MAX_IMAGE_SIDE} pixels a side.", "size")
        fields = {"positive_prompt": positive, "negative_prompt": body.negative_prompt or negative}
        fields |= {"width": width, "height": height, "step": body.step or model.config.step}  # type: ignore[dict-item]
        seed = random.randrange(1, 2**30) if body.seed is None else body.seed

        def make_response(results: list[MediaJobResponse]) -> Response:
            encoded = [base64.b64encode(result.media).decode() for result in results]
            as_url = body.response_format == "url"  # nothing is stored, so the URL holds the image
            images = [
                GeneratedImage(url=f"data:image/png;base64,{text}") if as_url else GeneratedImage(text)
                for text in encoded
            ]
            return make_json_response(protocol.ImagesResponse(int(time.time()), images))

        jobs = [MediaJobRequest("GenerateImage", {**fields, "seed": seed + index}) for index in range(body.n or 1)]
        return run_jobs(request, model, jobs, make_response)

    return router
