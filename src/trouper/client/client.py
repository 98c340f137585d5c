"""`trouper.Client`."""

import builtins
import logging
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from trouper import bundles
from trouper.client.connection import Connection
from trouper.client.downloads import save
from trouper.client.plain import plain
from trouper.client.users import Users
from trouper.errors import JobError, RunError, dotted
from trouper.v1 import job_service_pb2 as pb

if TYPE_CHECKING:
    from trouper.spec.draft import JobLike

log = logging.getLogger(__name__)

_PREFIX = "JOB_STATE_"
_STATES = [name.removeprefix(_PREFIX) for name, number in pb.JobState.items() if number]
_ENDED = "SUCCEEDED", "FAILED", "CANCELLED"
_SECONDS_TO_SUBMIT, _SECONDS_TO_CHECK, _PAUSE_SECONDS = 90, 600, 0.25
_PAGE = 500

_Place = str | os.PathLike[str]
_Overrides = Mapping[str, Any] | Iterable[str]


class Client:
    """A job service's client. Jobs and events are dicts with the fields of the service's messages.

    Any method raises `JobError` if the server refuses, and `ConnectionError` if it stays out of reach.

    Args:
        server: HOST:PORT, or grpcs://HOST:PORT for TLS. By default TROUPER_SERVER, or else this machine's.
        token: By default TROUPER_TOKEN.
        ca: A PEM file of the authority that signed the server's certificate, by default TROUPER_CA. It implies TLS.
    """

    def __init__(self, server: str | None = None, *, token: str | None = None, ca: _Place | None = None) -> None:
        self._connection = Connection(server, token, ca)
        self.users = Users(self._connection)

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(
        self,
        job: "JobLike | None",
        *,
        overrides: _Overrides = (),
        name: str = "",
        priority: int = 0,
        request_id: str | None = None,
        code: _Place | None = None,
    ) -> str:
        """Queues a job, and gives its id once it is stored.

        Args:
            job: As for `trouper.train`, like `overrides`.
            name: A label to find it by.
            priority: From -1000 to 1000. A higher one starts first, and lower ones give way to it.
            request_id: Submitting the same again under this id gives the first job, and makes no other.
            code: A folder of the job's modules, to send with it.
        """
        fields = {"name": name, "priority": priority, "request_id": request_id or secrets.token_hex(16)}
        return str(self._submit(job, overrides, code, _SECONDS_TO_SUBMIT, fields).job.id)

    def check(self, job: "JobLike | None", *, overrides: _Overrides = (), code: _Place | None = None) -> str:
        """Has the server check a job and step its env, and stores nothing. Gives the resolved job as YAML."""
        return str(self._submit(job, overrides, code, _SECONDS_TO_CHECK, {"validate_only": True}).resolved_job)

    def get(self, job_id: str) -> dict[str, Any]:
        response = self._connection.call("GetJob", id=job_id)
        return plain(response.job) | {"job_text": response.job_text, "history": [*map(plain, response.history)]}

    def list(
        self, *, states: str | Iterable[str] = (), name: str = "", owner: str = "", limit: int | None = None
    ) -> builtins.list[dict[str, Any]]:
        """Newest first."""
        wanted = [_state(state) for state in ([states] if isinstance(states, str) else states)]
        jobs = self._connection.paged("ListJobs", "jobs", _PAGE, limit, states=wanted, name=name, owner=owner)
        return [plain(job) for job in jobs]

    def watch(self, job_id: str, *, after: int = 0) -> Iterator[dict[str, Any]]:
        """Each `change`, `row` and `progress` from the `sequence` number `after` on, until the job ends."""
        for message in self._connection.follow("WatchJob", after, id=job_id):
            yield {key: value for key, value in plain(message).items() if value is not None}

    def wait(self, job_id: str, *, timeout: float | None = None) -> dict[str, Any]:
        """Gives the job once it has succeeded, failed or been cancelled. After `timeout` seconds, `TimeoutError`."""
        return self._await(job_id, lambda job: job["state"] in _ENDED, timeout)

    def logs(self, job_id: str, *, follow: bool = False) -> Iterator[str]:
        """The lines that its runners have printed; with `follow`, until the job ends."""
        return (line.text for line in self._connection.follow("ReadJobLogs", 0, id=job_id, follow=follow))

    def cancel(self, job_id: str) -> dict[str, Any]:
        """Ends a job for good. Returns once it has saved and stopped, and raises `RunError` if it could not save."""
        return self._stop("CancelJob", job_id)

    def pause(self, job_id: str) -> dict[str, Any]:
        """Frees a job's CPUs until `resume`. It returns or raises as `cancel` does."""
        return self._stop("PauseJob", job_id)

    def resume(self, job_id: str) -> dict[str, Any]:
        """Queues a paused or failed job again."""
        return plain(self._connection.call("ResumeJob", id=job_id).job)

    def delete(self, job_id: str) -> None:
        """With its logs and run folder. It must not be queued or running."""
        self._connection.call("DeleteJob", seconds=_SECONDS_TO_SUBMIT, id=job_id)

    def download(self, job_id: str, out: _Place, *, paths: str | Iterable[str] = ()) -> Path:
        """Writes its run folder, or only these `paths` in it, into a new or empty folder."""
        wanted, folder = [paths] if isinstance(paths, str) else [*paths], Path(out).expanduser()
        self.get(job_id)  # which waits for a server that is away
        save(lambda: self._connection.stream("DownloadJob", id=job_id, paths=wanted), folder)
        return folder

    def _submit(
        self, job: "JobLike | None", overrides: _Overrides, code: _Place | None, seconds: float, fields: dict[str, Any]
    ) -> Any:
        from trouper.spec import reach
        from trouper.spec.draft import Draft

        draft = Draft.of(job).override(overrides)
        for key, _ in reach.from_caller(draft.job()):  # Only this side knows the job's files and lines.
            raise JobError(
                f"{dotted(key)} is an object of this program, and a server takes only data and modules; define it in "
                "a module, name it as module:name, and pass that module's folder as `code`"
            )
        bundle = b"" if code is None else bundles.pack(code)
        with draft.locating():
            response = self._connection.call("SubmitJob", seconds, job=draft.text(), code=bundle, **fields)
        for warning in response.warnings:
            log.warning(warning)
        return response

    def _stop(self, method: str, job_id: str) -> dict[str, Any]:
        was_running = self._connection.call(method, id=job_id).job.state == pb.JOB_STATE_RUNNING
        job = self._await(job_id, lambda job: job["stopping_as"] not in ("PAUSED", "CANCELLED"), None)
        if was_running and (job["state"] == "FAILED" or (job["state"] in ("PAUSED", "CANCELLED") and job["reason"])):
            raise RunError(f"job {job_id} is {job['state']}: {job['reason']}")
        return job

    def _await(self, job_id: str, done: Callable[[dict[str, Any]], bool], timeout: float | None) -> dict[str, Any]:
        started = time.monotonic()
        while not done(job := self.get(job_id)):
            if timeout is not None and time.monotonic() - started >= timeout:
                raise TimeoutError(f"job {job_id} is still {job['state']} after {timeout:g} s")
            time.sleep(_PAUSE_SECONDS)
        return job


def _state(name: str) -> str:
    if (state := str(name).upper().removeprefix(_PREFIX)) not in _STATES:
        raise JobError(f"no job has the state {name!r}; use {', '.join(_STATES)}")
    return _PREFIX + state
