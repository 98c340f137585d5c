"""The commands that look after a job service's users."""

import json
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from trouper.cli.calls import AsJson
from trouper.cli.connecting import Ca, Server, calling
from trouper.cli.job_reports import columns, harmless, local_time
from trouper.errors import JobError
from trouper.units import format_bytes, format_count, format_seconds, parse_bytes, parse_seconds

app = typer.Typer(help="Look after a job service's users.", no_args_is_help=True, rich_markup_mode=None)

_ROLES = "viewer reads, member also has jobs, and admin may change anything."
Name = Annotated[str, typer.Argument(metavar="NAME", help="The user's name.", show_default=False)]
Cpus = Annotated[str | None, typer.Option(metavar="N", help="For all of the user's running jobs together.")]
Gpus = Annotated[str | None, typer.Option(metavar="N", help="The same for GPUs. It may be a fraction.")]
Queued = Annotated[str | None, typer.Option(metavar="N", help="Jobs that may wait. [default: the server's]")]
Priority = Annotated[str | None, typer.Option(metavar="N", help="The highest that a job may have.")]
Storage = Annotated[str | None, typer.Option(metavar="SIZE", help="For the user's run folders, such as 50GB.")]
JobTime = Annotated[str | None, typer.Option(metavar="TIME", help="For which one job may run, such as 12h.")]


@app.command()
def add(
    name: Name,
    role: Annotated[str, typer.Option("--role", metavar="ROLE", help=_ROLES)] = "member",
    max_cpus: Cpus = None,
    max_gpus: Gpus = None,
    max_queued: Queued = None,
    max_priority: Priority = None,
    max_storage: Storage = None,
    max_job_time: JobTime = None,
    server: Server = None,
    ca: Ca = None,
) -> None:
    """Add a user, and print their token. It can't be shown again."""
    with calling(server, ca) as (client, say):
        quota = _quota(max_cpus, max_gpus, max_queued, max_priority, max_storage, max_job_time)
        say(client.users.add(name, role=role, **quota))
        print(f"{name} sets TROUPER_TOKEN to this token, which can't be shown again", file=sys.stderr)


@app.command()
def update(
    name: Name,
    role: Annotated[str | None, typer.Option("--role", metavar="ROLE", help=_ROLES)] = None,
    max_cpus: Cpus = None,
    max_gpus: Gpus = None,
    max_queued: Queued = None,
    max_priority: Priority = None,
    max_storage: Storage = None,
    max_job_time: JobTime = None,
    server: Server = None,
    ca: Ca = None,
) -> None:
    """Change a user's role or limits. A limit of `none` lifts it."""
    with calling(server, ca) as (client, say):
        quota = _quota(max_cpus, max_gpus, max_queued, max_priority, max_storage, max_job_time)
        if not (role or quota):
            raise JobError("give --role, or a limit such as --max-cpus 8")
        name = client.users.update(name, role=role, **quota)["name"]
        say(_table([user for user in client.users.list(with_removed=True) if user["name"] == name]))


@app.command("list")
def list_users(
    with_removed: Annotated[bool, typer.Option("--all", help="Those that have been removed too.")] = False,
    as_json: AsJson = False,
    server: Server = None,
    ca: Ca = None,
) -> None:
    """List users, with what they use and may use."""
    with calling(server, ca) as (client, say):
        users = client.users.list(with_removed=with_removed)
        say(json.dumps(users) if as_json else _table(users))


@app.command()
def token(
    name: Annotated[str, typer.Argument(metavar="[NAME]", help="By default, yourself.", show_default=False)] = "",
    server: Server = None,
    ca: Ca = None,
) -> None:
    """Revoke a user's token, and print a new one."""
    with calling(server, ca) as (client, say):
        say(client.users.renew_token(name))


@app.command()
def remove(name: Name, server: Server = None, ca: Ca = None) -> None:
    """Revoke a user's token. Their jobs stay, and go on."""
    with calling(server, ca) as (client, say):
        left = len(client.list(states=["QUEUED", "RUNNING"], owner=name)) if name else 0
        client.users.remove(name)
        advice = f", with {format_count(left, 'job')} still queued or running; see `trouper jobs list --owner {name}`"
        say(f"user {name} is removed" + advice * bool(left))


@app.command()
def log(
    limit: Annotated[int, typer.Option(metavar="N", min=1, help="Only the newest.")] = 100,
    as_json: AsJson = False,
    server: Server = None,
    ca: Ca = None,
) -> None:
    """Show who has changed which job or user, newest first."""
    with calling(server, ca) as (client, say):
        changes, keys = client.users.log(limit=limit), ("user", "action", "target", "details")
        rows = [[local_time(own["time"]), *(harmless(own[key]).replace("\n", " ") for key in keys)] for own in changes]
        say(json.dumps(changes) if as_json else columns([["TIME", *map(str.upper, keys)], *rows]))


def _whole(text: str, option: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise JobError(f"{option} takes a whole number or none, and not {text!r:.40}") from None


def _fraction(text: str, option: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise JobError(f"{option} takes a number or none, and not {text!r:.40}") from None


_LIMITS: dict[str, tuple[str, Callable[[str, str], float]]] = {
    "cpus": ("--max-cpus", _whole),
    "gpus": ("--max-gpus", _fraction),
    "queued": ("--max-queued", _whole),
    "priority": ("--max-priority", _whole),
    "storage_bytes": ("--max-storage", parse_bytes),
    "job_seconds": ("--max-job-time", parse_seconds),
}


def _quota(*texts: str | None) -> dict[str, Any]:
    """Takes the options in the order of `_LIMITS`, and gives those that were given."""
    return {
        name: None if text.lower() == "none" else parse(text, option)
        for (name, (option, parse)), text in zip(_LIMITS.items(), texts, strict=True)
        if text is not None
    }


def _table(users: list[dict[str, Any]]) -> str:
    rows = [["NAME", "ROLE", "CPUS", "GPUS", "RUNNING", "QUEUED", "STORAGE", "MAX PRIORITY", "MAX JOB TIME"]]
    for user in users:
        quota, use = user["quota"], user["use"]
        cpus, gpus, queued = (_of(use[key], quota[key], "{:g}".format) for key in ("cpus", "gpus", "queued"))
        storage = _of(use["storage_bytes"], quota["storage_bytes"], format_bytes)
        priority = "-" if quota["priority"] is None else str(quota["priority"])
        time = "-" if quota["job_seconds"] is None else format_seconds(quota["job_seconds"])
        name = user["name"] + " (you)" * user["is_caller"] + " (removed)" * user["removed"]
        rows.append([name, user["role"], cpus, gpus, str(use["running"]), queued, storage, priority, time])
    return columns(rows)


def _of(used: float, limit: float | None, shown: Callable[[float], str]) -> str:
    return shown(used) if limit is None else f"{shown(used)} of {shown(limit)}"
