"""Measures a projector's memory with libmtmd, without reading its weights.

`mtmd_get_memory_usage` measures the image with which the engine warms up. That is often smaller than the largest image
that the projector accepts, for which the engine enlarges its compute buffer later. So the size is extrapolated.
"""

import bisect
import ctypes
import functools
import math
import os
import sys
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p
from typing import NamedTuple

from worker.engines.llama.native import bindings
from worker.engines.llama.native.bindings import NativeLibrary
from worker.protocol.layout import PHYSICAL_BATCH_SIZE
from worker.protocol.queries import ProjectorMemory, ProjectorQuery

_HOST_BYTES_PER_TOKEN = 48 << 10  # an image token's pixels as floats, and its embedding
_HOST_MASK_COPIES = 4
"""The engine fills an attention mask as F32, converts it to F16, and keeps that in an input buffer in RAM too."""
_MAP_WORDS, _ROOT_WORD, _CHILD_WORDS = (3, 1, slice(0, 2)) if sys.platform == "darwin" else (6, 2, slice(2, 4))
"""The layout of a `std::map` and of its nodes, in libc++ and in libstdc++."""


class ProjectorParameters(ctypes.Structure):
    _fields_ = bindings.build_fields(
        (c_bool, "use_gpu"),
        (c_void_p, "device"),
        (c_bool, "print_timings"),
        (c_int, "n_threads"),
        (c_char_p, "image_marker media_marker"),
        (c_int, "flash_attn_type"),
        (c_bool, "warmup"),
        (c_int, "image_min_tokens image_max_tokens"),
        (c_void_p, "cb_eval cb_eval_user_data"),
        (c_int, "batch_max_tokens"),
        (c_void_p, "progress_callback progress_callback_user_data"),
    )


class MemoryUsage(ctypes.Structure):
    _fields_ = bindings.build_fields(
        (c_size_t * _MAP_WORDS, "backend_mem_usage"), (c_int, "image_max_tokens"), (c_bool, "use_non_causal")
    )


def _sum_map_values(node_address: int) -> int:
    """Return the sum of the sizes in a subtree of a `std::map` from devices to sizes."""
    if not node_address:
        return 0
    *links, _device, size = (c_size_t * 6).from_address(node_address)
    return int(size) + sum(map(_sum_map_values, links[_CHILD_WORDS]))


class _Extrapolation(NamedTuple):
    total_bytes: int
    quadratic_bytes: int
    """The part of the total that grows with the square of the token count."""


def measure_projector(mtmd: NativeLibrary, query: ProjectorQuery) -> ProjectorMemory:
    get_defaults = mtmd.bind_function("mtmd_context_params_default", ProjectorParameters)
    get_usage = mtmd.bind_function(
        "_Z21mtmd_get_memory_usagePKc19mtmd_context_params", MemoryUsage, c_char_p, ProjectorParameters
    )

    @functools.cache
    def query_usage(token_limit: int, *, is_plain: bool) -> MemoryUsage:
        parameters = get_defaults()
        parameters.use_gpu, parameters.image_max_tokens = False, token_limit
        parameters.image_min_tokens = min(1, token_limit)
        parameters.flash_attn_type = bindings.FLASH_ATTN_DISABLED if is_plain else bindings.FLASH_ATTN_AUTO
        usage: MemoryUsage = get_usage(os.fsencode(query.path), parameters)
        if not usage.backend_mem_usage[_ROOT_WORD]:  # libmtmd has logged the cause
            raise SystemExit(1)
        return usage

    def measure_bytes(token_limit: int, *, is_plain: bool) -> int:
        return _sum_map_values(query_usage(token_limit, is_plain=is_plain).backend_mem_usage[_ROOT_WORD])

    own_limit = query_usage(-1, is_plain=False).image_max_tokens
    if own_limit <= 0:  # every image or tile has the size of the warmup
        return ProjectorMemory(measure_bytes(-1, is_plain=query.is_plain_attention), 0, 0)
    token_count = query.image_tokens or min(own_limit, query.max_default_image_tokens)
    if query_usage(-1, is_plain=False).use_non_causal:  # llama-server keeps such an image within one batch
        token_count = min(token_count, PHYSICAL_BATCH_SIZE)
    flash, actual = (
        _extrapolate_bytes(functools.partial(measure_bytes, is_plain=is_plain), token_count)
        for is_plain in (False, query.is_plain_attention)
    )
    host_bytes = token_count * _HOST_BYTES_PER_TOKEN + _HOST_MASK_COPIES * flash.quadratic_bytes
    return ProjectorMemory(actual.total_bytes, host_bytes, own_limit)


def _extrapolate_bytes(measure_bytes: Callable[[int], int], token_count: int) -> _Extrapolation:
    """Return the memory for an image of `token_count` tokens. `measure_bytes` takes a limit on the warmup's tokens.

    The warmup is a square, which grows with the limit up to a size that depends on the projector. Each tensor is linear
    or quadratic in the token count, so three sizes give a parabola.
    """
    warmup_bytes, sides = measure_bytes(token_count), range(1, math.isqrt(token_count) + 1)
    side = 1 + bisect.bisect_left(sides, warmup_bytes, key=lambda side: measure_bytes(side**2))
    if side < 8 or side > len(sides):  # the limit is tiny or has no effect, or the warmup is the largest image
        return _Extrapolation(warmup_bytes, 0)
    small, medium, large = ((side * eighths // 8) ** 2 for eighths in (6, 7, 8))
    first_slope = (measure_bytes(medium) - measure_bytes(small)) / (medium - small)
    slope = (warmup_bytes - measure_bytes(medium)) / (large - medium)
    curvature = max(0, (slope - first_slope) / (large - small))
    growth = (token_count - large) * (slope + curvature * (token_count - medium))
    return _Extrapolation(warmup_bytes + int(growth), int(curvature * token_count**2))
