"""The `serve` command."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from trouper.addresses import DEFAULT_SERVER
from trouper.cli.calls import Metrics, Ray, working
from trouper.errors import JobError
from trouper.units import parse_bytes, parse_seconds

_File = Path | None
_LEAST_RUNNER_BYTES = 2**26


def serve(
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Beyond loopback, it needs a token.")
    ] = DEFAULT_SERVER,
    metrics: Metrics = None,
    data: Annotated[
        _File, typer.Option(metavar="DIR", help="For the store and run folders. [default: ~/.local/share/trouper]")
    ] = None,
    redis: Annotated[
        str | None, typer.Option(metavar="URL", envvar="TROUPER_REDIS", help="Keep jobs there, and share its queue.")
    ] = None,
    allow_volatile_redis: Annotated[
        bool, typer.Option("--allow-volatile-redis", help="Use a Redis whose settings let it lose jobs.")
    ] = False,
    ray: Ray = None,
    runs: Annotated[
        str | None, typer.Option(metavar="DIR|URL", help="For run folders, such as s3://BUCKET. [default: DATA/runs]")
    ] = None,
    cpus: Annotated[int | None, typer.Option(metavar="N", min=1, help="For jobs to share. [default: all]")] = None,
    token_file: Annotated[_File, typer.Option(metavar="FILE", help="In place of TROUPER_TOKEN.")] = None,
    tls_cert: Annotated[_File, typer.Option(metavar="FILE", help="A PEM certificate chain.")] = None,
    tls_key: Annotated[_File, typer.Option(metavar="FILE", help="Its key.")] = None,
    allow_module: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Let jobs import it. Give it once for each.")
    ] = None,
    allow_path: Annotated[
        list[str] | None,
        typer.Option(metavar="DIR|hf://OWNER", help="Let jobs name paths or runs in it. Give it once for each."),
    ] = None,
    allow_variable: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Let jobs name it as ${env:NAME}. Give it once for each.")
    ] = None,
    allow_code: Annotated[
        bool, typer.Option("--allow-code", help="Take `submit --code`, which lets clients run anything.")
    ] = False,
    max_queued: Annotated[int, typer.Option(metavar="N", min=1, help="Jobs that each user may have waiting.")] = 1000,
    max_job_cpus: Annotated[int, typer.Option(metavar="N", min=1, help="That one job may ask for.")] = 64,
    max_job_gpus: Annotated[int, typer.Option(metavar="N", min=0, help="That one job may ask for.")] = 8,
    retries: Annotated[int, typer.Option(metavar="N", min=0, help="Runners that a job may lose.")] = 5,
    lease_seconds: Annotated[
        int, typer.Option(metavar="N", min=3, max=86_400, help="Of silence, after which a runner is lost.")
    ] = 30,
    runner_memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="That one runner may use, such as 8GiB. [default: 90% of all]")
    ] = None,
    keep_finished: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Delete jobs this long after they end, such as 30d. [default: never]"),
    ] = None,
) -> None:
    """Run the job service."""
    results = sys.stdout
    with working():
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # Its children exec at once.
        from trouper.service import server
        from trouper.service.jobs.permissions import Permissions
        from trouper.service.jobs.server_context import Limits
        from trouper.service.settings import Settings, default_data_folder

        modules = tuple(name.strip() for names in allow_module or () for name in names.split(","))
        if bad := [name for name in modules if not all(map(str.isidentifier, name.split(".")))]:
            raise JobError(f"--allow-module takes a module's name, such as my_envs, and not {bad[0]!r}")
        paths = tuple(path if "://" in path else str(Path(path).expanduser().absolute()) for path in allow_path or ())
        runner_bytes = None if runner_memory is None else parse_bytes(runner_memory, "--runner-memory")
        if runner_bytes is not None and runner_bytes < _LEAST_RUNNER_BYTES:
            raise JobError(f"no job runs in --runner-memory {runner_memory}; give more, such as 8GiB")
        keep_seconds = None if keep_finished is None else parse_seconds(keep_finished, "--keep-finished")
        settings = Settings(
            listen=listen,
            metrics=metrics,
            data=data or default_data_folder(),
            redis=redis,
            allow_volatile_redis=allow_volatile_redis,
            ray=ray,
            runs=runs,
            token_file=token_file,
            tls_cert=tls_cert,
            tls_key=tls_key,
            permissions=Permissions(
                modules=modules, paths=paths, variables=tuple(allow_variable or ()), code=allow_code
            ),
            limits=Limits(
                cpus, max_queued, max_job_cpus, max_job_gpus, retries, lease_seconds, runner_bytes, keep_seconds
            ),
        )
        server.serve(settings, lambda text: print(text, file=results, flush=True))
