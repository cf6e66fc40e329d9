"""Image generation backend for diffusers pipelines in safetensors format."""

import inspect
from collections.abc import Callable
from typing import Any

import diffusers
import torch

from worker.engines.media.backend_pb2 import GenerateImageRequest, ModelOptions
from worker.engines.media.backends import torch_device


class Backend:
    def __init__(self, options: ModelOptions) -> None:
        device, dtype = torch_device.select_device(options)
        pipeline_class: Any = getattr(diffusers, options.PipelineType or "DiffusionPipeline")
        pipeline = pipeline_class.from_pretrained(options.ModelFile, torch_dtype=dtype, use_safetensors=True)
        self._pipeline = pipeline.to(device)
        self._pipeline.set_progress_bar_config(disable=True)
        if options.SchedulerType:
            if not options.SchedulerType.endswith("Scheduler") or not hasattr(diffusers, options.SchedulerType):
                raise ValueError("diffusers.scheduler_type must name a class, such as EulerAncestralDiscreteScheduler")
            self._pipeline.scheduler = getattr(diffusers, options.SchedulerType).from_config(
                self._pipeline.scheduler.config
            )
        self._guidance_scale = options.CFGScale

    def GenerateImage(self, request: GenerateImageRequest, is_active: Callable[[], bool]) -> None:
        def raise_if_cancelled(_pipeline: object, _step: int, _time: object, tensors: object) -> object:
            if not is_active():
                raise InterruptedError
            return tensors

        options = {
            "width": request.width,
            "height": request.height,
            "num_inference_steps": request.step,
            "negative_prompt": request.negative_prompt,
            "guidance_scale": self._guidance_scale,
            "generator": torch.Generator().manual_seed(request.seed),
        }
        if "callback_on_step_end" in inspect.signature(self._pipeline.__call__).parameters:
            options["callback_on_step_end"] = raise_if_cancelled
        arguments = {name: value for name, value in options.items() if value}
        self._pipeline(prompt=request.positive_prompt, **arguments).images[0].save(request.dst, "PNG")
