"""`python -m worker.engines.media.backends NAME --addr ADDRESS` serves one of the shipped backends."""

import argparse
import importlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from worker.engines.media import protocol
from worker.protocol import backends


class BackendServicer:
    """Dispatcher of gRPC calls to the class `Backend` in a module.

    That class is constructed from the model's options, and has a method for each call that it supports.
    """

    def __init__(self, module: str) -> None:
        self._module = module
        self._backend: object = None

    def create_handler(self, method: str) -> Callable[[Any, grpc.ServicerContext], Any]:
        response_type = protocol.METHODS[method][1]

        def handle_call(request: Any, context: grpc.ServicerContext) -> Any:
            if method == "Health":
                return response_type(message=b"OK")
            try:
                if method == "LoadModel":
                    self._backend = importlib.import_module(self._module).Backend(request)
                    return response_type(success=True)
                if not hasattr(self._backend, method):
                    raise ValueError(f"this backend does not do {method}")
                return response_type(
                    **(getattr(self._backend, method)(request, context.is_active) or {"success": True})
                )
            except Exception as error:  # a model's library can raise any exception; the caller gets its message
                return context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:1000] or type(error).__name__)

        return handle_call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=backends.BUILTIN_BACKENDS)
    parser.add_argument("--addr", required=True)
    arguments = parser.parse_args()
    servicer = BackendServicer(f"worker.engines.media.backends.{arguments.name}")
    handlers = {
        method: grpc.unary_unary_rpc_method_handler(
            servicer.create_handler(method), request_type.FromString, response_type.SerializeToString
        )
        for method, (request_type, response_type) in protocol.METHODS.items()
    }
    # Jobs run one at a time, because each already uses all the threads that the backend is allowed.
    server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler(protocol.SERVICE, handlers)])
    server.add_insecure_port(arguments.addr)
    server.start()
    server.wait_for_termination()


main()
