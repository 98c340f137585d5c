"""What the commands that talk to a job service have in common."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trouper.cli.calls import working

if TYPE_CHECKING:
    from trouper.client.client import Client

Server = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="With grpcs:// for TLS. [default: TROUPER_SERVER, or this machine's]"),
]
Ca = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Use TLS, and trust this authority. [default: TROUPER_CA]")
]
_Say = Callable[[str], None]


@contextmanager
def calling(server: str | None, ca: Path | None) -> Iterator[tuple["Client", _Say]]:
    """Gives the client, and what prints a result."""
    say = partial(print, file=sys.stdout)
    with working():
        from trouper.client.client import Client

        with Client(server, ca=ca) as client:
            yield client, say
