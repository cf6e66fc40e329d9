"""Lists this machine's devices, and checks which operations they support."""

import ctypes

from rpc.protocol.ggml import COMPUTE_FLAG
from worker.engines.llama.native import bindings
from worker.engines.llama.native.bindings import DeviceProperties, GgmlTensor, NativeLibrary
from worker.protocol.queries import BackendDevice, GraphOperation, Operand, SupportQuery, SupportResult


def list_devices(ggml: NativeLibrary) -> list[BackendDevice]:
    devices = []
    for index in range(ggml.ggml_backend_dev_count()):
        properties = DeviceProperties()
        ggml.ggml_backend_dev_get_props(ggml.ggml_backend_dev_get(index), properties)
        if properties.type != bindings.DEVICE_TYPE_ACCEL:  # BLAS is a device with no memory
            name, description = properties.name.decode(), properties.description.decode(errors="replace").strip()
            pci_address = properties.device_id.decode().lower() if properties.device_id else None
            is_integrated = properties.type == bindings.DEVICE_TYPE_IGPU
            total_bytes, free_bytes = properties.memory_total, properties.memory_free
            devices.append(BackendDevice(name, description, total_bytes, free_bytes, is_integrated, pci_address))
    return devices


def query_support(ggml: NativeLibrary, query: SupportQuery) -> list[SupportResult]:
    device = ggml.ggml_backend_dev_by_name(query.device.encode())
    if not device:
        raise SystemExit(f"error: there is no device {query.device}")
    return [_check_graph_support(ggml, device, graph) for graph in query.graphs]


def _check_graph_support(ggml: NativeLibrary, device: int, graph: tuple[GraphOperation, ...]) -> SupportResult:
    buffer_type, scratch_bytes, unsupported = ggml.ggml_backend_dev_buffer_type(device), 0, []
    for operation in graph:
        sources = [_create_tensor(source) if source else None for source in operation.sources]
        node = _create_tensor(operation.result)
        node.op, node.flags = operation.code, COMPUTE_FLAG
        node.op_params[:] = operation.parameters
        node.src[: len(sources)] = [ctypes.addressof(source) if source else None for source in sources]
        if ggml.ggml_backend_dev_supports_op(device, node):
            allocated_bytes = ggml.ggml_backend_buft_get_alloc_size(buffer_type, node)
            scratch_bytes = max(scratch_bytes, allocated_bytes - ggml.ggml_nbytes(node))
        else:
            unsupported.append(operation)
    if worst := max(unsupported, key=lambda operation: operation.is_pinned, default=None):
        return SupportResult(worst.label, worst.is_pinned, scratch_bytes)
    return SupportResult(scratch_bytes=scratch_bytes)


def _create_tensor(operand: Operand) -> GgmlTensor:
    return GgmlTensor(type=operand.type, ne=operand.sizes, nb=operand.strides)
