"""Failures as gRPC statuses with details."""

import json
import logging

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from trouper.errors import JobError, ServerFull, dotted
from trouper.secrecy import Secrets
from trouper.service.jobs import errors

log = logging.getLogger(__name__)

# A status travels in headers, three times over and escaped, and clients may drop those above 8 KiB.
_MOST_BYTES = 1100


_Code = grpc.StatusCode
_KINDS: dict[type[Exception], tuple[grpc.StatusCode, str]] = {
    errors.BadToken: (_Code.UNAUTHENTICATED, "BAD_TOKEN"),
    errors.NoSuchJob: (_Code.NOT_FOUND, "NO_SUCH_JOB"),
    errors.NoSuchUser: (_Code.NOT_FOUND, "NO_SUCH_USER"),
    errors.UserExists: (_Code.ALREADY_EXISTS, "USER_EXISTS"),
    errors.NoSuchFile: (_Code.NOT_FOUND, "NO_SUCH_FILE"),
    errors.WrongState: (_Code.FAILED_PRECONDITION, "WRONG_STATE"),
    errors.NotAllowed: (_Code.PERMISSION_DENIED, "NOT_ALLOWED"),
    errors.RequestReused: (_Code.ALREADY_EXISTS, "REQUEST_ID_REUSED"),
    ServerFull: (_Code.RESOURCE_EXHAUSTED, "FULL"),
    errors.PastTheEnd: (_Code.OUT_OF_RANGE, "NO_SUCH_SEQUENCE"),
    JobError: (_Code.INVALID_ARGUMENT, "INVALID"),
    errors.NoRoom: (_Code.RESOURCE_EXHAUSTED, "FULL"),
    errors.Outage: (_Code.UNAVAILABLE, "OUTAGE"),
    errors.Superseded: (_Code.ABORTED, "SUPERSEDED"),
    errors.Missing: (_Code.DATA_LOSS, "FILE_LOST"),
}


def status_of(error: Exception, method: str, secrets: Secrets) -> grpc.Status:
    kind = next((kind for kind in type(error).__mro__ if kind in _KINDS), None)
    if kind is None:
        log.error(f"{method} failed", exc_info=error)
    code, reason = _KINDS[kind] if kind else (_Code.INTERNAL, "INTERNAL")
    message = _shortened(secrets.hidden(str(error)) if kind else "the server failed; its log has the traceback")
    key = error.key if isinstance(error, JobError) and len(json.dumps(error.key)) < 200 else ()
    status = status_pb2.Status(code=code.value[0], message=message)
    metadata = {"key": json.dumps(key)} if key else {}
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=reason, domain="trouper", metadata=metadata))
    if method == "SubmitJob" and code in (_Code.INVALID_ARGUMENT, _Code.PERMISSION_DENIED):
        violations = error_details_pb2.BadRequest()
        field = error.field if isinstance(error, errors.BadField) else dotted(("job", *key))
        violations.field_violations.add(field=field, description=message)
        status.details.add().Pack(violations)
    return rpc_status.to_status(status)


def _shortened(message: str) -> str:
    """From the middle, since a traceback ends with its cause."""
    text, half = message.encode(errors="replace"), _MOST_BYTES // 2
    return (text if len(text) <= _MOST_BYTES else text[:half] + b"\n...\n" + text[-half:]).decode(errors="ignore")
