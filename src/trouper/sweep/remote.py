"""Training a sweep's runs on a job service. They go on there if the sweep is interrupted."""

import shutil
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trouper.client.client import Client
from trouper.errors import AccessDenied, JobError, RunError, ServerFull
from trouper.spec import syntax
from trouper.spec.draft import Draft
from trouper.sweep.executor import Ending
from trouper.sweep.state import Trial
from trouper.training.saved_runs import JOB_SCHEME


class _Rows:
    """A job's rows as they come. A watch that breaks is taken up again where it ended."""

    def __init__(self, client: Client, job_id: str) -> None:
        self._client, self._job_id = client, job_id
        self._rows: list[dict[str, Any]] = []
        self._sequence, self._is_complete = 0, False
        self._thread = threading.Thread()

    def so_far(self) -> list[dict[str, Any]]:
        if not (self._is_complete or self._thread.is_alive()):
            self._thread = threading.Thread(target=self._follow, daemon=True)
            self._thread.start()
        return list(self._rows)

    def _follow(self) -> None:
        with suppress(JobError, RunError, ConnectionError, ValueError):  # `ending` reports those that last.
            for event in self._client.watch(self._job_id, after=self._sequence):
                self._sequence = event["sequence"]
                if row := event.get("row"):
                    self._rows.append({"env_steps": row["env_steps"], **row["values"]})
            self._is_complete = True


class ServiceExecutor:
    def __init__(
        self, client: Client, folder: Path, sweep_id: str, parallel: int | None, code: Path | None, priority: int
    ) -> None:
        self._client, self._folder, self._sweep_id = client, folder, sweep_id
        self._parallel, self._code, self._priority = parallel, code, priority
        self._states: dict[str, str] = {}  # of the jobs under way
        self._rows: dict[str, _Rows] = {}
        client.list(limit=1)  # A wrong address or token is no fault of a trial's.

    def has_room(self, draft: Draft) -> bool:
        """The service knows what fits, so there is room until one of the sweep's jobs has to wait."""
        return len(self._states) < self._parallel if self._parallel else "QUEUED" not in self._states.values()

    def start(self, trial: Trial, draft: Draft, parent: Trial | None) -> None:
        if parent:
            draft.override({"continue_from": {"run": f"{JOB_SCHEME}{parent.job_id}", "checkpoint": parent.env_steps}})
        trial.job_id = trial.job_id or self._client.submit(
            syntax.parse(draft.text(), trial.name).data,
            name=f"{self._folder.name[:100]}/{trial.name}",
            priority=self._priority,
            request_id=f"sweep-{self._sweep_id}-{trial.name}-{trial.tries}",  # in case sweep.json missed the answer
            code=self._code,
        )
        self._states[trial.name] = "QUEUED"

    def ending(self, trial: Trial) -> Ending | None:
        """A revoked token, or a full disk here, is no fault of the trial's. It stops the sweep instead."""
        assert trial.job_id
        try:
            job = self._client.get(trial.job_id)
            self._states[trial.name] = state = job["state"]
            if state not in ("SUCCEEDED", "FAILED", "CANCELLED"):
                return None
            if job["summary"]:
                shutil.rmtree(self._folder / trial.name, ignore_errors=True)  # an earlier try's download
                self._client.download(trial.job_id, self._folder / trial.name)
            error = None if state == "SUCCEEDED" else job["reason"] or f"job {trial.job_id} was cancelled"
        except ServerFull:
            return None
        except AccessDenied:
            raise
        except (JobError, RunError) as failure:
            if isinstance(failure.__cause__, OSError):
                raise failure.__cause__ from None
            error = str(failure)
        del self._states[trial.name]
        self._rows.pop(trial.name, None)
        return Ending(error)

    def rows(self, trial: Trial) -> list[dict[str, Any]]:
        assert trial.job_id
        if trial.name not in self._rows:
            self._rows[trial.name] = _Rows(self._client, trial.job_id)
        return self._rows[trial.name].so_far()

    def output(self, trial: Trial) -> Iterator[str]:
        if trial.job_id:
            with suppress(JobError):  # The job has been deleted.
                yield from self._client.logs(trial.job_id)

    def stop(self, trial: Trial) -> None:
        assert trial.job_id
        with suppress(JobError, RunError):  # It has just ended, or it keeps an earlier checkpoint.
            self._client.cancel(trial.job_id)

    def close(self) -> None:
        self._client.close()
