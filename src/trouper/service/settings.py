"""What the operator chooses for a server."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from trouper.service.jobs.permissions import Permissions
from trouper.service.jobs.server_context import Limits


@dataclass(frozen=True)
class Settings:
    """Each is a flag of `trouper serve`."""

    listen: str
    metrics: str | None
    data: Path
    redis: str | None = field(repr=False)
    allow_volatile_redis: bool
    ray: str | None
    runs: str | None
    token_file: Path | None
    tls_cert: Path | None
    tls_key: Path | None
    permissions: Permissions
    limits: Limits


def default_data_folder() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "trouper").expanduser()
