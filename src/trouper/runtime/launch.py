"""Choosing and opening a runtime. Ray is imported only once it is needed."""

import ipaddress
import logging
import socket
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from trouper.errors import JobError, NoCluster
from trouper.runtime.base import Runtime
from trouper.runtime.embedded import embedded_head

if TYPE_CHECKING:
    from trouper.runtime.cluster import RayRuntime

# In a notebook, importing Ray would ask for widgets to be installed, for displays that no run uses.
warnings.filterwarnings("ignore", "IProgress not found")
logging.getLogger("ray.widgets.util").setLevel(logging.WARNING)


def already_on_ray() -> bool:
    """Whether the user's own program has called `ray.init`."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@contextmanager
def embedded_runtime(workers: int, gpus: int, bytes_in_flight: int) -> Iterator[Runtime]:
    with embedded_head(workers, gpus, bytes_in_flight) as head:
        from trouper.runtime.cluster import connected  # while the head starts

        with connected(head.address(), loopback=True, token=head.token) as runtime:
            yield runtime


@contextmanager
def existing_runtime(address: str | None, shipped: Path | None = None) -> Iterator["RayRuntime"]:
    """The cluster at `address`, or the one that this process has joined. Ray copies a `shipped` zip to each node."""
    from trouper.runtime.cluster import connected, joined

    if already_on_ray() and address not in (None, "auto"):
        raise JobError(f"this process has called ray.init already, so leave out the address {address}")
    opened = joined() if already_on_ray() or not address else connected(address, _is_loopback(address), shipped=shipped)
    with opened as runtime:
        yield runtime


def _is_loopback(address: str) -> bool:
    """Also refuses an address where nothing listens, which Ray would keep trying for minutes."""
    if address == "auto":
        return False
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise JobError(f"--ray takes the HOST:PORT that `ray start --head` printed, or auto; got {address!r}")
    try:
        with socket.create_connection((host, port), timeout=10) as connection:
            return ipaddress.ip_address(connection.getpeername()[0]).is_loopback
    except OSError as error:
        raise NoCluster(
            f"no Ray cluster answers at {address} ({error}); start one, or leave out --ray for an embedded one"
        ) from None
