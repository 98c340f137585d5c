"""Reading an earlier run, which may be a stranger's. One from the Hub chooses no code or file without consent."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from trouper.errors import JobError, Key
from trouper.networks.settings import InitSettings
from trouper.spec import reach
from trouper.spec.draft import Draft, relocated_text
from trouper.spec.explain import dotted
from trouper.spec.job import Job
from trouper.storage import hub
from trouper.storage.checkpoints import SavedPolicy
from trouper.storage.run_folder import RunFolder

RunLike = str | os.PathLike[str]

JOB_SCHEME = "job:"  # before the id of a job on the same job service


def is_on_the_hub(run: RunLike) -> bool:
    return os.fspath(run).startswith(hub.SCHEME)


def with_jobs(saved: SavedPolicy, change: Callable[[str], str]) -> SavedPolicy:
    """It changes the text of its job, and of those that trained its frozen policies."""
    roles = {
        name: role.model_copy(update={"frozen_job": role.frozen_job and change(role.frozen_job)})
        for name, role in (saved.roles or {}).items()
    }
    return replace(saved, job=change(saved.job), roles=roles or None)


def relocated(saved: SavedPolicy, folder: RunFolder) -> SavedPolicy:
    """In a copy of the project, its job names the copy's modules and data."""
    return with_jobs(saved, lambda text: relocated_text(text, saved.run_folder, folder.path))


@dataclass(frozen=True)
class SavedRun:
    name: str  # which finds the same files again, from any working folder
    folder: RunFolder
    trusted: bool = True

    @staticmethod
    def open(run: RunLike, trust_code: bool = False) -> "SavedRun":
        if is_on_the_hub(name := os.fspath(run)):
            path, address = hub.download(hub.Address.parse(name), with_code=trust_code)
            return SavedRun(str(address), RunFolder(path), trust_code)
        if name.startswith(JOB_SCHEME) and not os.path.exists(name):
            raise JobError(f"{name} is for a submitted job's continue_from; here, `trouper jobs download` it first")
        return SavedRun(os.path.abspath(os.path.expanduser(name)), RunFolder.existing(run))

    @staticmethod
    def named_by(wanted: InitSettings, folder: Path | None) -> "SavedRun":
        """A relative path starts from the `folder` of the job's file, or else from the working folder."""
        beside = folder / os.path.expanduser(wanted.run) if folder and not is_on_the_hub(wanted.run) else None
        return SavedRun.open(beside if beside and beside.exists() else wanted.run, wanted.trust_code)

    def policy(self, which: str | int | None) -> SavedPolicy:
        """Its networks are safe to build. To build its env too, first `require_consent`."""
        saved = self.folder.checkpoints.policy(which)
        return with_jobs(saved, self._rehomed) if is_on_the_hub(self.name) else relocated(saved, self.folder)

    def draft(self, saved: SavedPolicy) -> Draft:
        return Draft.from_text(saved.job, f"the job of {self.name}")

    def require_consent(self, theirs: Job, ours: Job) -> None:
        """For what the run's job names, unless the user's overrides have replaced that."""
        kept = {*reach.imports(ours), *reach.paths(ours)}
        self._refuse(named for named in (*reach.imports(theirs), *reach.paths(theirs)) if named in kept)

    def _rehomed(self, text: str) -> str:
        """The only folder that it may add to the search for modules is its own."""
        draft, code = Draft.from_text(text, f"the job of {self.name}"), self.folder.path / hub.CODE
        self._refuse(named for named in reach.imports(draft.job()) if named[0] == ("network", "encoder"))
        return draft.override({"module_paths": [str(code)] if self.trusted and code.is_dir() else []}).text()

    def _refuse(self, named: Iterable[tuple[Key, str]]) -> None:
        if not self.trusted and (wanted := [f"{text!r:.100} ({dotted(key)!r:.60})" for key, text in named]):
            raise JobError(
                f"{self.name} would import or open {', '.join(wanted[:10])}, and so could do anything that you can. "
                "If you trust its author, add --trust-code; in Python, or beside `run` in a job, set trust_code"
            )
