"""Calls to a server: retried while it is away, and with its failures as our own errors."""

import json
import logging
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message
from google.rpc.error_details_pb2 import ErrorInfo
from grpc_status import rpc_status

from trouper.addresses import DEFAULT_SERVER, Address
from trouper.errors import AccessDenied, JobError, RunError, ServerFull
from trouper.service.tokens import clean_token, read_token
from trouper.v1 import job_service_pb2 as pb
from trouper.v1.job_service_pb2_grpc import JobServiceStub

log = logging.getLogger(__name__)

# For how long a server is tried: one that has never answered, for a call, and for a stream.
_SECONDS_AT_FIRST, _SECONDS_FOR_A_CALL, _SECONDS_FOR_A_STREAM = 3, 30, 600
_PAUSE_SECONDS, _LEAST_IDLE_SECONDS = 0.25, 0.5
_SECURE = "grpcs://"
_OPTIONS = {
    "grpc.initial_reconnect_backoff_ms": 200,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.keepalive_time_ms": 20_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.max_receive_message_length": 2**26,
    "grpc.use_local_subchannel_pool": 1,
}
_Code = grpc.StatusCode
_PASSING = _Code.UNAVAILABLE, _Code.CANCELLED
_FAILURES = _Code.INTERNAL, _Code.UNKNOWN, _Code.DATA_LOSS, _Code.ABORTED


class Aborted(RunError):
    """The call may succeed if it starts again."""


class Connection:
    def __init__(self, server: str | None, token: str | None, ca: str | os.PathLike[str] | None) -> None:
        server = (server or os.environ.get("TROUPER_SERVER") or DEFAULT_SERVER).strip()
        self._address = address = Address.parse(server.removeprefix(_SECURE), "--server")
        token = clean_token(token, "the token") if token else read_token()
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        options = list((_OPTIONS | {"grpc.enable_http_proxy": int(not address.is_loopback)}).items())
        ca = ca or os.environ.get("TROUPER_CA")
        self._secure, self._answered = bool(ca) or server.startswith(_SECURE), False
        if self._secure:
            credentials = grpc.ssl_channel_credentials(_certificates(ca) if ca else None)
            self._channel = grpc.secure_channel(f"dns:///{address}", credentials, options)
        else:
            self._channel = grpc.insecure_channel(f"dns:///{address}", options)
        self._stub = JobServiceStub(self._channel)

    def close(self) -> None:
        self._channel.close()

    def call(self, method: str, seconds: float = 30, **fields: Any) -> Any:
        request, since = _request(method, fields), time.monotonic()
        while True:
            try:
                response = getattr(self._stub, method)(request, timeout=seconds, metadata=self._metadata)
            except grpc.RpcError as error:
                self._bear(error, since, _SECONDS_FOR_A_CALL)
            else:
                self._answered = True
                return response

    def paged(self, method: str, items: str, size: int, limit: int | None, **fields: Any) -> list[Any]:
        """Gives up to `limit` of the messages in the field `items` of a call's pages, which hold `size` at most."""
        found, token = list[Any](), ""
        while (wanted := size if limit is None else min(size, limit - len(found))) > 0:
            page = self.call(method, page_size=wanted, page_token=token, **fields)
            found += getattr(page, items)
            if not (token := page.next_page_token):
                break
        return found

    def stream(self, method: str, **fields: Any) -> Iterator[Any]:
        """It is not retried."""
        try:
            yield from self._stream(method, fields)
        except grpc.RpcError as error:
            raise self._explain(error) from None

    def follow(self, method: str, after: int, **fields: Any) -> Iterator[Any]:
        """For a stream whose messages have sequence numbers. A break loses none of them."""
        since, has_warned = math.inf, False  # `since` is when this outage began
        while True:
            started = time.monotonic()
            try:
                for message in self._stream(method, {**fields, "after_sequence": after}):
                    after, since, has_warned = message.sequence, math.inf, False
                    yield message
                return
            except grpc.RpcError as error:
                # A proxy resets a stream that has had nothing to say for a while. That is no outage.
                was_idle = time.monotonic() - started > _LEAST_IDLE_SECONDS and self._answers(fields["id"])
                since = math.inf if was_idle else min(since, time.monotonic())
                self._bear(error, since, _SECONDS_FOR_A_STREAM)
                if self._answered and not (was_idle or has_warned):
                    log.warning(f"lost touch with {self._address}; trying for {_SECONDS_FOR_A_STREAM // 60} minutes")
                has_warned = not was_idle

    def _answers(self, job_id: str) -> bool:
        try:
            self._stub.GetJob(pb.GetJobRequest(id=job_id), timeout=_SECONDS_AT_FIRST, metadata=self._metadata)
        except grpc.RpcError:
            return False
        return True

    def _stream(self, method: str, fields: dict[str, Any]) -> Iterator[Any]:
        call = getattr(self._stub, method)(_request(method, fields), metadata=self._metadata)
        try:
            for message in call:
                self._answered = True
                yield message
        finally:
            call.cancel()

    def _bear(self, error: Any, since: float, seconds: float) -> None:
        """Returns if the call is worth another try."""
        self._answered |= _info(error) is not None
        patience = seconds if self._answered else _SECONDS_AT_FIRST
        if not _may_pass(error) or time.monotonic() - since > patience:
            raise self._explain(error) from None
        time.sleep(_PAUSE_SECONDS)

    def _explain(self, error: Any) -> Exception:
        code, message, info = error.code(), error.details(), _info(error)
        if _may_pass(error) or code == _Code.DEADLINE_EXCEEDED:
            if info:
                return ConnectionError(message)
            cause = message.rpartition("last error: ")[2]
            if "refused" in cause or "resolv" in cause:
                advice = "Start one with `trouper serve`, or name it by --server or TROUPER_SERVER."
            elif self._secure:
                advice = f"It must use TLS, with a certificate for {self._address.host} from an authority in --ca."
            else:
                advice = f"Check --server or TROUPER_SERVER. If it uses TLS, put {_SECURE} before it, or give --ca."
            return ConnectionError(f"no job service answers at {self._address} ({cause}).\n{advice}")
        if code == _Code.UNIMPLEMENTED:
            return ConnectionError(
                f"what answers at {self._address} is no Trouper job service, or too old for this call; check --server"
            )
        if info and info.reason == "FULL":
            return ServerFull(message)
        if code in _FAILURES:
            return (Aborted if code == _Code.ABORTED else RunError)(message)
        kind = AccessDenied if code in (_Code.UNAUTHENTICATED, _Code.PERMISSION_DENIED) else JobError
        return kind(message, tuple(json.loads(info.metadata.get("key", "[]"))) if info else ())


def _request(method: str, fields: dict[str, Any]) -> Message:
    try:
        request: Message = getattr(pb, f"{method}Request")(**fields)
    except (TypeError, ValueError) as error:
        raise JobError(f"an argument can't be sent: {error}") from None
    return request


def _may_pass(error: Any) -> bool:
    """The server's own failures carry details. One without them comes from a proxy or the network."""
    is_reset = error.code() in (_Code.INTERNAL, _Code.UNKNOWN) and _info(error) is None
    return is_reset or error.code() in _PASSING


def _info(error: Any) -> ErrorInfo | None:
    status, info = rpc_status.from_call(error), ErrorInfo()
    return info if status and any(detail.Unpack(info) for detail in status.details) else None


def _certificates(path: str | os.PathLike[str]) -> bytes:
    try:
        content = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise JobError(f"--ca {path} can't be read: {error.strerror}") from None
    if b"BEGIN CERTIFICATE" not in content:
        raise JobError(f"--ca {path} holds no certificate; give it a PEM file")
    return content
