"""A server's token and certificate."""

import logging
import os
import ssl
from pathlib import Path

import grpc

from trouper.addresses import Address
from trouper.errors import JobError
from trouper.secrecy import Secrets
from trouper.service.settings import Settings
from trouper.service.tokens import MAKE_ONE, read_token

log = logging.getLogger(__name__)


def token_of(settings: Settings, address: Address) -> str | None:
    token = read_token(settings.token_file)
    if address.is_loopback:
        return token
    if not token:
        raise JobError(
            f"other machines can reach {address}, so it needs a token; set TROUPER_TOKEN or --token-file to what this "
            f"prints: {MAKE_ONE}"
        )
    if not settings.tls_cert:
        log.warning("without --tls-cert and --tls-key, the token crosses the network as plain text")
    return token


def credentials_of(settings: Settings) -> grpc.ServerCredentials | None:
    if not (settings.tls_cert or settings.tls_key):
        return None
    if not (settings.tls_cert and settings.tls_key):
        raise JobError("--tls-cert and --tls-key go together; give both")
    pair = _read(settings.tls_key, "--tls-key"), _read(settings.tls_cert, "--tls-cert")
    try:  # gRPC would only say that it can't bind.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except ssl.SSLError:
        raise JobError("--tls-cert and --tls-key must be a PEM certificate and its key, with no passphrase") from None
    return grpc.ssl_server_credentials([pair])


def secrets_of(settings: Settings, token: str | None) -> Secrets:
    allowed = [os.environ.get(name) for name in settings.permissions.variables]
    return Secrets([token, *allowed], data=settings.redis)


def _read(path: Path, option: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise JobError(f"{option} {path} can't be read: {error.strerror}") from None
