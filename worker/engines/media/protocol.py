"""The gRPC methods that backend.proto declares, each with its request and response classes."""

from typing import Any

from worker.engines.media import backend_pb2

_BACKEND = backend_pb2.DESCRIPTOR.services_by_name["Backend"]
SERVICE: str = _BACKEND.full_name
METHODS: dict[str, tuple[Any, Any]] = {
    method.name: (getattr(backend_pb2, method.input_type.name), getattr(backend_pb2, method.output_type.name))
    for method in _BACKEND.methods
}
