"""What every call passes through: the checks of its token and role, the clock, and the wording of its failure."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from trouper.errors import JobError
from trouper.secrecy import Secrets
from trouper.service.metrics import ServerMetrics
from trouper.service.statuses import status_of
from trouper.service.users.access import Authenticator, Call
from trouper.v1 import job_service_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["JobService"]
_METHODS = {f"/{SERVICE.full_name}/{method.name}": method.name for method in SERVICE.methods}
_OPEN = "/grpc.health.v1.Health/"  # since probes carry no token


class Gate(grpc.ServerInterceptor):
    """Each call is taken as a stream of requests, so that a refusal doesn't wait for a stranger's message.

    A token is checked in its call's own thread: the store may be slow, and all calls share that of `intercept_service`.
    """

    def __init__(self, authenticator: Authenticator, secrets: Secrets, metrics: ServerMetrics) -> None:
        self._authenticator, self._secrets, self._metrics = authenticator, secrets, metrics

    def intercept_service(self, continuation: Callable[[Any], Any], handler_call_details: Any) -> Any:
        handler, path = continuation(handler_call_details), handler_call_details.method
        if handler is None or path.startswith(_OPEN):
            return handler
        return self._answering(_METHODS[path], handler) if path in _METHODS else self._reflecting(handler)

    def _reflecting(self, handler: Any) -> Any:
        def stream(requests: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
            with self._timed("other", context):
                Call(self._authenticator, "reflection", context)
                yield from handler.stream_stream(requests, context)

        return grpc.stream_stream_rpc_method_handler(stream, handler.request_deserializer, handler.response_serializer)

    def _answering(self, method: str, handler: Any) -> Any:
        def parsed(requests: Iterator[bytes]) -> Any:
            try:
                return handler.request_deserializer(next(requests))
            except (DecodeError, StopIteration):  # which gRPC would call INTERNAL
                raise JobError(f"the message is no {method}Request; build it from the service's proto file") from None

        def once(requests: Iterator[bytes], context: grpc.ServicerContext) -> Any:
            with self._timed(method, context):
                call = Call(self._authenticator, method, context)
                return handler.unary_unary(parsed(requests), call)

        def stream(requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[Any]:
            with self._timed(method, context):
                call = Call(self._authenticator, method, context)
                for response in handler.unary_stream(parsed(requests), call):
                    call.check_again()
                    yield response

        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(stream, response_serializer=handler.response_serializer)
        return grpc.stream_unary_rpc_method_handler(once, response_serializer=handler.response_serializer)

    @contextmanager
    def _timed(self, method: str, context: grpc.ServicerContext) -> Iterator[None]:
        started, code = time.perf_counter(), grpc.StatusCode.CANCELLED
        try:
            yield
            code = grpc.StatusCode.OK if context.is_active() else code
        except grpc.RpcError:  # The client went before its message had come.
            raise
        except Exception as error:
            code = (status := status_of(error, method, self._secrets)).code
            context.abort_with_status(status)
        finally:
            self._metrics.observe(method, code.name, time.perf_counter() - started)
