"""Noticing that the env, or other code of the user's, is no longer what a sweep's earlier runs trained on."""

import os
from collections.abc import Iterable
from pathlib import Path

from trouper.arrays import State
from trouper.errors import JobError
from trouper.storage.run_folder import RunFolder
from trouper.sweep.state import Trial
from trouper.training.provenance import changes_on_disk


class Changes:
    """It holds the first hash that any of the sweep's runs recorded for each module and each data file."""

    def __init__(self, folder: Path, trials: Iterable[Trial]) -> None:
        self._folder = folder
        self._first: State = {"code": {}, "data": {}, "files": {}}
        for trial in trials:
            self.add(trial)

    def add(self, trial: Trial) -> list[str]:
        """Gives the ways in which a run that has ended differs from the earlier ones. A failed one doesn't count."""
        run, reasons = RunFolder(self._folder / trial.name), []
        record = {} if trial.state == "failed" else run.provenance()
        for kind, what in (("code", "the code of"), ("data", "the data in")):
            for name, digest in record.get(kind, {}).items():
                if self._first[kind].setdefault(name, digest) != digest:
                    reasons.append(f"{what} {name} has changed")
        for name, file in record.get("files", {}).items():
            in_a_copy = os.path.normpath(run.path / os.path.relpath(file, record["run_folder"]))
            self._first["files"].setdefault(name, in_a_copy if os.path.exists(in_a_copy) else file)
        return reasons

    def require_none(self) -> None:
        if reasons := changes_on_disk(self._first):
            raise self.refusal(reasons)

    def refusal(self, reasons: list[str]) -> JobError:
        return JobError(
            f"{reasons[0]} since the sweep in {self._folder} began, so its runs could not be compared; undo the change "
            "and run the same command, or choose another --out"
        )
