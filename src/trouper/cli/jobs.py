"""The commands that talk to a job service."""

import json
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trouper.cli import job_reports
from trouper.cli.calls import AsJson, JobWords, split
from trouper.cli.connecting import Ca, Server, calling
from trouper.errors import JobError, RunError
from trouper.telemetry.display import display, lines_of_warnings
from trouper.telemetry.observer import Progress

if TYPE_CHECKING:
    from trouper.client.client import Client

app = typer.Typer(help="Look after submitted jobs.", no_args_is_help=True, rich_markup_mode=None)

Id = Annotated[str, typer.Argument(metavar="ID", help="What `submit` printed.", show_default=False)]


def submit(
    words: JobWords = None,
    wait: Annotated[bool, typer.Option("--wait", help="Watch it, and exit with 1 unless it succeeds.")] = False,
    request_id: Annotated[str | None, typer.Option(metavar="ID", help="The same one again makes no new job.")] = None,
    name: Annotated[str, typer.Option(metavar="TEXT", help="A label to find it by.")] = "",
    priority: Annotated[int, typer.Option(metavar="N", min=-1000, max=1000, help="Lower ones give way to it.")] = 0,
    code: Annotated[Path | None, typer.Option(metavar="DIR", help="Send this folder of the job's modules.")] = None,
    validate_only: Annotated[
        bool, typer.Option("--validate-only", help="Have the server check it, and print the resolved job.")
    ] = False,
    server: Server = None,
    ca: Ca = None,
) -> None:
    """Queue a job on a job service, and print its id."""
    with calling(server, ca) as (client, say):
        job, overrides = split(words)
        if validate_only:
            if wait:
                raise JobError("--validate-only makes no job to --wait for; leave one of them out")
            return say(client.check(job, overrides=overrides, code=code).removesuffix("\n"))
        job_id = client.submit(job, overrides=overrides, name=name, priority=priority, request_id=request_id, code=code)
        say(job_id)
        if wait:
            _show(client, job_id)
            print(job_reports.result(_succeeded(client, job_id)), file=sys.stderr)
    return None


@app.command("list")
def list_jobs(
    state: Annotated[
        list[str] | None, typer.Option("--state", metavar="STATE", help="Only in this state. Give it once for each.")
    ] = None,
    name: Annotated[str, typer.Option(metavar="TEXT", help="Only with this name.")] = "",
    owner: Annotated[str, typer.Option(metavar="USER", help="Only this user's.")] = "",
    limit: Annotated[int | None, typer.Option(metavar="N", min=1, help="Only the newest.")] = None,
    as_json: AsJson = False,
    server: Server = None,
    ca: Ca = None,
) -> None:
    """List jobs, newest first."""
    with calling(server, ca) as (client, say):
        jobs = client.list(states=state or (), name=name, owner=owner, limit=limit)
        say(json.dumps(jobs) if as_json else job_reports.table(jobs))


@app.command()
def get(job_id: Id, as_json: AsJson = False, server: Server = None, ca: Ca = None) -> None:
    """Show a job, what has happened to it, and why."""
    with calling(server, ca) as (client, say):
        job = client.get(job_id)
        say(json.dumps(job) if as_json else job_reports.details(job))


@app.command()
def watch(
    job_id: Id,
    as_json: Annotated[bool, typer.Option("--json", help="Print each event as a line of JSON.")] = False,
    server: Server = None,
    ca: Ca = None,
) -> None:
    """Show a job's progress until it ends. Exits with 1 unless it succeeds."""
    with calling(server, ca) as (client, say):
        if as_json:
            for event in client.watch(job_id):
                say(json.dumps(event))
            _succeeded(client, job_id)
        else:
            _show(client, job_id)
            say(job_reports.result(_succeeded(client, job_id)))


@app.command()
def logs(
    job_id: Id,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    server: Server = None,
    ca: Ca = None,
) -> None:
    """Print what a job's runners have printed."""
    with calling(server, ca) as (client, say):
        for line in client.logs(job_id, follow=follow):
            say(line)


@app.command()
def cancel(job_id: Id, server: Server = None, ca: Ca = None) -> None:
    """End a job for good, after a checkpoint."""
    with calling(server, ca) as (client, say):
        say(job_reports.state(client.cancel(job_id)))


@app.command()
def pause(job_id: Id, server: Server = None, ca: Ca = None) -> None:
    """Stop a job at a checkpoint, until it is resumed."""
    with calling(server, ca) as (client, say):
        say(job_reports.state(client.pause(job_id)))


@app.command()
def resume(job_id: Id, server: Server = None, ca: Ca = None) -> None:
    """Queue a paused or failed job again."""
    with calling(server, ca) as (client, say):
        say(job_reports.state(client.resume(job_id)))


@app.command()
def download(
    job_id: Id,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A new or empty folder. [default: runs/ID]")] = None,
    path: Annotated[
        list[str] | None,
        typer.Option("--path", metavar="PATH", help="Only this file or folder. Give it once for each."),
    ] = None,
    server: Server = None,
    ca: Ca = None,
) -> None:
    """Fetch a job's run folder, as of its last checkpoint."""
    with calling(server, ca) as (client, say):
        say(str(client.download(job_id, out or Path("runs", job_id), paths=path or ())))


@app.command()
def delete(job_id: Id, server: Server = None, ca: Ca = None) -> None:
    """Remove a job with its logs and run folder."""
    with calling(server, ca) as (client, say):
        client.delete(job_id)
        say(f"job {job_id} is deleted")


def _show(client: "Client", job_id: str) -> None:
    job = client.get(job_id)
    warner = threading.Thread(target=_show_warnings, args=[client, job_id], daemon=True)
    try:
        with display(job_reports.title(job), "waiting for its first round") as shown:
            warner.start()
            for event in client.watch(job_id):
                if progress := event.get("progress"):
                    shown.progress(Progress(**progress, last=not progress["seconds_left"]))
                elif (change := event.get("change")) and change["state"] in ("QUEUED", "RUNNING", "PAUSED"):
                    print(job_reports.state({"id": job_id, **change}), file=sys.stderr)
            warner.join()
    except KeyboardInterrupt:
        print(f"the job goes on; to end it: trouper jobs cancel {job_id}", file=sys.stderr)
        raise


def _show_warnings(client: "Client", job_id: str) -> None:
    with suppress(JobError, RunError, ConnectionError, ValueError):  # The watch beside it reports those.
        for line in lines_of_warnings(client.logs(job_id, follow=True)):
            print(job_reports.harmless(line), file=sys.stderr)


def _succeeded(client: "Client", job_id: str) -> dict[str, Any]:
    if (job := client.wait(job_id))["state"] != "SUCCEEDED":
        raise RunError(job_reports.state(job))
    return job
