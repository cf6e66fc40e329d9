"""Compares the constants and struct layouts that are copied from llama.cpp with the pinned source.

Each comparison is compiled as a `static_assert`, so a failure lists the C++ expressions whose values have changed.
"""

import ctypes
import os
import re
import struct
import subprocess

import pytest

from rpc.protocol import ggml, wire
from rpc.protocol.ggml import GgmlOp, GgmlType
from rpc.protocol.wire import RpcCommand
from tests.support.media_models import fetch_llama_source
from worker.engines.llama.native import bindings, projector
from worker.snapshots import slot_file

pytestmark = pytest.mark.full

RPC_TENSOR_FIELDS = {
    "type": wire.TYPE_FIELD,
    "ne": wire.SHAPE_FIELD,
    "nb": wire.STRIDES_FIELD,
    "op": wire.OP_FIELD,
    "flags": wire.FLAGS_FIELD,
    "src": wire.SOURCES_FIELD,
    "view_src": wire.VIEW_SOURCE_FIELD,
    "buffer": wire.BUFFER_FIELD,
    "data": wire.DATA_FIELD,
    "name": wire.NAME_FIELD,
}
C_STRUCTS = {
    "ggml_tensor": bindings.GgmlTensor,
    "ggml_backend_dev_props": bindings.DeviceProperties,
    "ggml_backend_meta_split_state": bindings.SplitState,
    "llama_model_tensor_buft_override": bindings.BufferOverride,
    "llama_model_params": bindings.ModelParameters,
    "llama_context_params": bindings.ContextParameters,
    "llama_meta_device_get_split_state_userdata": bindings.SplitRequest,
    "mtmd_context_params": projector.ProjectorParameters,
    "mtmd_memory_usage": projector.MemoryUsage,
}


@pytest.fixture(scope="module")
def assert_source_values():
    """Return a function that asserts that each C++ expression in a dict has the given value."""
    tree = fetch_llama_source()
    headers = ["cstddef", "ggml-rpc.h", "llama.h", "mtmd.h", "transport.h"]
    declarations = [f"#include <{header}>" for header in headers]
    for path, pattern in {
        "ggml/src/ggml-rpc/ggml-rpc.cpp": r"#pragma pack\(push, 1\).*?#pragma pack\(pop\)",
        "src/llama-model.h": r"struct llama_meta_device_get_split_state_userdata \{.*?\};",
    }.items():
        declarations.append(re.search(pattern, (tree / path).read_text(), re.DOTALL)[0])
    includes = [f"-I{tree / directory}" for directory in ("include", "ggml/include", "ggml/src/ggml-rpc", "tools/mtmd")]
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-fsyntax-only", *includes, "-x", "c++", "-"]

    def assert_values(expected):
        assertions = [f'static_assert({code} == {int(value)}, "{code}");' for code, value in expected.items()]
        program = "\n".join([*declarations, *assertions, ""])
        result = subprocess.run(command, input=program, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr

    return assert_values


def build_field_expressions(struct_name, field_name, offset, size):
    return {f"offsetof({struct_name}, {field_name})": offset, f"sizeof({struct_name}::{field_name})": size}


def test_changed_value_is_detected(assert_source_values):
    with pytest.raises(AssertionError, match="RPC_CMD_HELLO"):
        assert_source_values({"RPC_CMD_HELLO": RpcCommand.HELLO + 1})


def test_rpc_commands(assert_source_values):
    expected = {f"RPC_CMD_{command.name}": command for command in RpcCommand}
    expected["RPC_CMD_NONE"] = len(RpcCommand) + 1  # only SET_TENSOR_HASH is omitted, because the proxy disables it
    for part, number in zip(("MAJOR", "MINOR", "PATCH"), wire.PROTOCOL_VERSION, strict=True):
        expected[f"RPC_PROTO_{part}_VERSION"] = number
    assert_source_values(expected)


def test_rpc_request_sizes(assert_source_values):
    fixed_sizes = {command: sizes[0] for command, sizes in wire.BODY_SIZES.items() if len(sizes) == 1 and sizes[0]}
    assert_source_values({f"sizeof(rpc_msg_{command.name.lower()}_req)": size for command, size in fixed_sizes.items()})


def test_rpc_tensor_layout(assert_source_values):
    expected = {"sizeof(rpc_tensor)": wire.TENSOR.size}
    for name, field in RPC_TENSOR_FIELDS.items():
        expected |= build_field_expressions("rpc_tensor", name, field.start, field.stop - field.start)
    assert_source_values(expected)


def test_ggml_enums(assert_source_values):
    assert_source_values(
        {
            **{f"GGML_OP_{member.name}": member for member in GgmlOp},
            **{f"GGML_TYPE_{member.name}": member for member in GgmlType},
            "GGML_TENSOR_FLAG_OUTPUT": ggml.OUTPUT_FLAG,
            "GGML_TENSOR_FLAG_COMPUTE": ggml.COMPUTE_FLAG,
        }
    )


def test_binding_constants(assert_source_values):
    pooling_types = {name or "unspecified": value for name, value in bindings.POOLING_TYPES.items()}
    assert_source_values(
        {
            "GGML_MAX_SRC": bindings.MAX_SOURCES,
            "GGML_BACKEND_META_MAX_DEVICES": bindings.MAX_DEVICES,
            "GGML_LOG_LEVEL_ERROR": bindings.LOG_ERROR,
            "GGML_BACKEND_DEVICE_TYPE_IGPU": bindings.DEVICE_TYPE_IGPU,
            "GGML_BACKEND_DEVICE_TYPE_ACCEL": bindings.DEVICE_TYPE_ACCEL,
            "GGML_BACKEND_BUFFER_USAGE_WEIGHTS": bindings.BUFFER_USAGE_WEIGHTS,
            "GGML_BACKEND_SPLIT_AXIS_MIRRORED": bindings.SPLIT_AXIS_MIRRORED,
            "GGML_BACKEND_SPLIT_AXIS_PARTIAL": bindings.SPLIT_AXIS_PARTIAL,
            "LLAMA_LOAD_MODE_NONE": bindings.LOAD_MODE_NONE,
            "LLAMA_FLASH_ATTN_TYPE_AUTO": bindings.FLASH_ATTN_AUTO,
            "LLAMA_FLASH_ATTN_TYPE_DISABLED": bindings.FLASH_ATTN_DISABLED,
            "LLAMA_CONTEXT_TYPE_MTP": bindings.CONTEXT_TYPE_MTP,
            **{f"LLAMA_POOLING_TYPE_{name.upper()}": value for name, value in pooling_types.items()},
        }
    )


def test_binding_struct_layouts(assert_source_values):
    expected = {}
    for struct_name, structure in C_STRUCTS.items():
        expected[f"sizeof({struct_name})"] = ctypes.sizeof(structure)
        for name, _ in structure._fields_:
            field = getattr(structure, name)
            expected |= build_field_expressions(struct_name, name, field.offset, field.size)
    assert_source_values(expected)


def test_slot_file_versions(assert_source_values):
    assert_source_values(
        {"LLAMA_STATE_SEQ_MAGIC": slot_file.FILE_MAGIC, "LLAMA_STATE_SEQ_VERSION": slot_file.FILE_VERSION}
    )
    source = "".join(
        (fetch_llama_source() / f"tools/server/server-{name}.cpp").read_text() for name in ("context", "common")
    )
    constants = {
        name: int(value, 0)
        for name, value in re.findall(r"constexpr uint32_t (\w+) *= (\w+);", source)
        if value[0].isdigit()
    }
    appendices = [
        struct.pack("<II", constants[f"SLOT_{name}_MAGIC"], constants[f"SLOT_{name}_VERSION"])
        for name in ("CKPT", "DRAFT")
    ]
    assert appendices == [slot_file.CHECKPOINTS_MAGIC, slot_file.DRAFT_MAGIC]
    assert constants["SERVER_TOKENS_STATE_VERSION"] == slot_file.TOKENS_VERSION
