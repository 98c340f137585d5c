"""Makes a cluster's secrets, and leaves alone any that exist.

Usage: make_secrets.py files FOLDER | make_secrets.py kubernetes
"""

import json
import os
import secrets
import ssl
import sys
from http import HTTPStatus
from http.client import HTTPSConnection
from pathlib import Path

_NAME = "trouper-secrets"
_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_RANDOM = "api/token", "ray/token", "redis/password", "grafana/password"


def completed(known: dict[str, str]) -> dict[str, str]:
    """Hexadecimal needs no escaping in a URL or a configuration."""
    values = {name: known.get(name) or secrets.token_hex(24) for name in _RANDOM}
    password = values["redis/password"]
    return values | {"redis/auth.conf": f"requirepass {password}\n", "redis/url": f"redis://:{password}@redis:6379"}


def as_files(folder: Path) -> None:
    """Anyone may read them, since each service is another user. A container mounts only the volumes that it needs."""
    known = {name: path.read_text().strip() for name in _RANDOM if (path := folder / name).exists()}
    for name, value in completed(known).items():
        (path := folder / name).parent.mkdir(exist_ok=True)
        with (draft := path.with_name(".draft")).open("w") as file:
            file.write(value)
            file.flush()
            os.fsync(file.fileno())
        draft.chmod(0o644)
        draft.replace(path)


def as_a_secret() -> None:
    """It may only create, so it can't read one."""
    values = {name.replace("/", "-"): value for name, value in completed({}).items()}
    server = HTTPSConnection(
        os.environ["KUBERNETES_SERVICE_HOST"],
        int(os.environ["KUBERNETES_SERVICE_PORT"]),
        timeout=30,
        context=ssl.create_default_context(cafile=_ACCOUNT / "ca.crt"),
    )
    server.request(
        "POST",
        f"/api/v1/namespaces/{(_ACCOUNT / 'namespace').read_text()}/secrets",
        json.dumps({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": _NAME}, "stringData": values}),
        {"Authorization": f"Bearer {(_ACCOUNT / 'token').read_text()}", "Content-Type": "application/json"},
    )
    if (answer := server.getresponse()).status not in (HTTPStatus.CREATED, HTTPStatus.CONFLICT):
        sys.exit(f"Kubernetes would not make the Secret {_NAME}: {answer.status} {answer.reason}")
    print(f"the Secret {_NAME} {'was made' if answer.status == HTTPStatus.CREATED else 'exists'}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["files", folder]:
            as_files(Path(folder))
        case ["kubernetes"]:
            as_a_secret()
        case _:
            sys.exit(__doc__)
