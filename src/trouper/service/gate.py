"""What every call passes through: the token's check, the clock, and the wording of its failure."""

import hmac
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from trouper.errors import JobError
from trouper.secrecy import Secrets
from trouper.service.metrics import ServerMetrics
from trouper.service.statuses import BadToken, status_of
from trouper.v1 import job_service_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["JobService"]
_METHODS = {f"/{SERVICE.full_name}/{method.name}": method.name for method in SERVICE.methods}
_OPEN = "/grpc.health.v1.Health/"  # since probes carry no token


class Gate(grpc.ServerInterceptor):
    def __init__(self, token: str | None, secrets: Secrets, metrics: ServerMetrics) -> None:
        self._token, self._secrets, self._metrics = token, secrets, metrics

    def intercept_service(self, continuation: Callable[[Any], Any], handler_call_details: Any) -> Any:
        path, method = handler_call_details.method, _METHODS.get(handler_call_details.method)
        if not path.startswith(_OPEN) and (problem := self._refusal(handler_call_details.invocation_metadata)):
            return self._refusing(method or "other", problem)
        handler = continuation(handler_call_details)
        return self._answering(method, handler) if method else handler

    def _refusal(self, metadata: Any) -> str:
        if self._token is None:
            return ""
        scheme, _, given = dict(metadata).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            return "this server needs a token; set TROUPER_TOKEN, or send the metadata `authorization: Bearer TOKEN`"
        right = hmac.compare_digest(given.strip().encode(errors="replace"), self._token.encode())
        return "" if right else "the token is wrong; set TROUPER_TOKEN to the server's"

    def _refusing(self, method: str, problem: str) -> Any:
        """As a stream, so that the answer doesn't wait for a stranger's message."""

        def refuse(requests: Any, context: grpc.ServicerContext) -> Any:
            with self._call(method, context):
                raise BadToken(problem)

        return grpc.stream_stream_rpc_method_handler(refuse)

    def _answering(self, method: str, handler: Any) -> Any:
        def parsed(request: bytes) -> Any:
            try:
                return handler.request_deserializer(request)
            except DecodeError:  # which gRPC would call INTERNAL
                raise JobError(f"the message is no {method}Request; build it from the service's proto file") from None

        def once(request: bytes, context: grpc.ServicerContext) -> Any:
            with self._call(method, context):
                return handler.unary_unary(parsed(request), context)

        def stream(request: bytes, context: grpc.ServicerContext) -> Iterator[Any]:
            with self._call(method, context):
                yield from handler.unary_stream(parsed(request), context)

        if handler.response_streaming:
            return grpc.unary_stream_rpc_method_handler(stream, response_serializer=handler.response_serializer)
        return grpc.unary_unary_rpc_method_handler(once, response_serializer=handler.response_serializer)

    @contextmanager
    def _call(self, method: str, context: grpc.ServicerContext) -> Iterator[None]:
        started, code = time.perf_counter(), grpc.StatusCode.CANCELLED
        try:
            yield
            code = grpc.StatusCode.OK if context.is_active() else code
        except Exception as error:
            code = (status := status_of(error, method, self._secrets)).code
            context.abort_with_status(status)
        finally:
            self._metrics.observe(method, code.name, time.perf_counter() - started)
