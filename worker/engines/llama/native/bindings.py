"""ctypes bindings for ggml.h, ggml-backend.h and llama.h, as the pinned llama.cpp declares them."""

import ctypes
import sys
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

MAX_SOURCES = 10
MAX_DEVICES = 16
LogCallback = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
LOG_ERROR = 4
DEVICE_TYPE_IGPU, DEVICE_TYPE_ACCEL = 2, 3
BUFFER_USAGE_WEIGHTS = 1
SPLIT_AXIS_MIRRORED, SPLIT_AXIS_PARTIAL = 10, 11
LOAD_MODE_NONE = 0
FLASH_ATTN_AUTO, FLASH_ATTN_DISABLED = -1, 0
CONTEXT_TYPE_MTP = 1
POOLING_TYPES = {None: -1, "mean": 1, "cls": 2, "last": 3, "rank": 4}


def build_fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, field_type) for field_type, names in groups for name in names.split()]


class GgmlTensor(ctypes.Structure):
    _fields_ = build_fields(
        (c_int, "type"),
        (c_void_p, "buffer"),
        (c_int64 * 4, "ne"),
        (c_size_t * 4, "nb"),
        (c_int, "op"),
        (ctypes.c_uint8 * 64, "op_params"),
        (c_int, "flags"),
        (c_void_p * MAX_SOURCES, "src"),
        (c_void_p, "view_src"),
        (c_size_t, "view_offs"),
        (c_void_p, "data"),
        (ctypes.c_char * 64, "name"),
        (c_void_p, "extra"),
        (ctypes.c_char * 8, "padding"),
    )


class DeviceProperties(ctypes.Structure):
    _fields_ = build_fields(
        (c_char_p, "name description"),
        (c_size_t, "memory_free memory_total"),
        (c_int, "type"),
        (c_char_p, "device_id"),
        (c_bool * 5, "caps"),
    )


class BufferOverride(ctypes.Structure):
    _fields_ = build_fields((c_char_p, "pattern"), (c_void_p, "buft"))


class ModelParameters(ctypes.Structure):
    _fields_ = build_fields(
        (POINTER(c_void_p), "devices"),
        (POINTER(BufferOverride), "tensor_buft_overrides"),
        (c_int, "n_gpu_layers split_mode load_mode lazy_mode main_gpu"),
        (POINTER(c_float), "tensor_split"),
        (c_void_p, "progress_callback progress_callback_user_data kv_overrides"),
        (c_bool, "vocab_only check_tensors use_extra_bufts no_host no_alloc load_mtp"),
    )


class ContextParameters(ctypes.Structure):
    _fields_ = build_fields(
        (c_uint32, "n_ctx n_batch n_ubatch n_seq_max n_rs_seq n_outputs_max n_outputs_max_per_seq"),
        (c_int, "n_threads n_threads_batch ctx_type rope_scaling_type pooling_type attention_type flash_attn_type"),
        (c_float, "rope_freq_base rope_freq_scale yarn_ext_factor yarn_attn_factor yarn_beta_fast yarn_beta_slow"),
        (c_uint32, "yarn_orig_ctx"),
        (c_void_p, "cb_eval cb_eval_user_data"),
        (c_int, "type_k type_v"),
        (c_size_t, "moe_cache_size"),
        (c_float, "moe_cache_cpu_share"),
        (c_void_p, "abort_callback abort_callback_data"),
        (c_bool, "embeddings offload_kqv no_perf op_offload swa_full kv_unified"),
        (c_void_p, "samplers"),
        (c_size_t, "n_samplers"),
        (c_void_p, "ctx_other"),
    )


class SplitRequest(ctypes.Structure):
    _fields_ = build_fields((c_size_t, "n_devices"), (c_void_p, "model"))


class SplitState(ctypes.Structure):
    _fields_ = build_fields(
        (c_int, "axis"), (c_int64 * (16 * MAX_DEVICES), "ne"), (c_uint32 * 16, "nr"), (c_uint32, "n_segments")
    )


_TENSOR_POINTER = POINTER(GgmlTensor)
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the return type, followed by the argument types
    "ggml_backend_load_all_from_path": (None, c_char_p),
    "ggml_backend_dev_count": (c_size_t,),
    "ggml_backend_dev_get": (c_void_p, c_size_t),
    "ggml_backend_dev_by_name": (c_void_p, c_char_p),
    "ggml_backend_dev_get_props": (None, c_void_p, POINTER(DeviceProperties)),
    "ggml_backend_dev_supports_op": (c_bool, c_void_p, _TENSOR_POINTER),
    "ggml_backend_dev_buffer_type": (c_void_p, c_void_p),
    "ggml_backend_buft_get_alloc_size": (c_size_t, c_void_p, _TENSOR_POINTER),
    "ggml_backend_buffer_get_usage": (c_int, c_void_p),
    "ggml_backend_buffer_name": (c_char_p, c_void_p),
    "ggml_backend_reg_by_name": (c_void_p, c_char_p),
    "ggml_backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "ggml_backend_register": (None, c_void_p),
    "ggml_graph_n_nodes": (c_int, c_void_p),
    "ggml_graph_nodes": (POINTER(c_void_p), c_void_p),
    "ggml_nbytes": (c_size_t, _TENSOR_POINTER),
    "ggml_op_desc": (c_char_p, _TENSOR_POINTER),
    "ggml_type_name": (c_char_p, c_int),
    "llama_log_set": (None, LogCallback, c_void_p),
    "llama_backend_init": (None,),
    "llama_model_default_params": (ModelParameters,),
    "llama_context_default_params": (ContextParameters,),
    "llama_model_load_from_file": (c_void_p, c_char_p, ModelParameters),
    "llama_init_from_model": (c_void_p, c_void_p, ContextParameters),
    "llama_free": (None, c_void_p),
    "llama_n_ubatch": (c_uint32, c_void_p),
    "llama_model_get_vocab": (c_void_p, c_void_p),
    "llama_vocab_n_tokens": (c_int, c_void_p),
    "llama_model_n_layer": (c_int, c_void_p),
    "llama_model_n_layer_nextn": (c_int, c_void_p),
    "llama_model_n_embd_out": (c_int, c_void_p),
    "llama_n_rs_seq": (c_uint32, c_void_p),
    "llama_set_embeddings_nextn": (None, c_void_p, c_bool, c_bool),
    "llama_set_embeddings_layer_inp": (None, c_void_p, c_uint32, c_bool),
    "llama_model_n_swa": (c_int, c_void_p),
    "llama_model_is_recurrent": (c_bool, c_void_p),
    "llama_model_is_hybrid": (c_bool, c_void_p),
    "llama_graph_reserve": (c_void_p, c_void_p, c_uint32, c_uint32, c_uint32),
    "llama_model_meta_val_str": (c_int, c_void_p, c_char_p, c_char_p, c_size_t),
    "llama_model_n_embd": (c_int, c_void_p),
    "llama_model_get_tensor": (c_void_p, c_void_p, c_char_p),
    "llama_arch_name": (c_char_p, c_int),
    "llama_arch_supports_sm_tensor": (c_bool, c_int),
    "llama_meta_device_get_split_state": (SplitState, _TENSOR_POINTER, POINTER(SplitRequest)),
}
# These functions are declared in llama-ext.h and llama-model.h, which are C++, so their symbols are mangled names.
_SYMBOLS = {
    "llama_graph_reserve": "_Z19llama_graph_reserveP13llama_contextjjj",
    "llama_model_get_tensor": "_ZNK11llama_model10get_tensorEPKc",
    "llama_arch_name": "_Z15llama_arch_name8llm_arch",
    "llama_arch_supports_sm_tensor": "_Z29llama_arch_supports_sm_tensor8llm_arch",
    "llama_meta_device_get_split_state": "_Z33llama_meta_device_get_split_statePK11ggml_tensorPv",
}


class NativeLibrary:
    """libggml or libllama, with every backend loaded. Its attributes are the library's functions."""

    def __init__(self, directory: Path, name: str) -> None:
        self._library = ctypes.CDLL(str(directory / f"lib{name}.{'dylib' if sys.platform == 'darwin' else 'so'}"))
        self.ggml_backend_load_all_from_path(bytes(directory))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = self.bind_function(_SYMBOLS.get(name, name), *_SIGNATURES[name])
        setattr(self, name, function)
        return function

    def bind_function(self, symbol: str, *signature: Any) -> Callable[..., Any]:
        """Return the function `symbol`. `signature` is its return type, followed by its argument types."""
        function = self._library[symbol]
        function.restype, *function.argtypes = signature
        return function
