"""Reading an earlier run, which may be a stranger's. Then it chooses no code or file without consent."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

from trouper.errors import JobError, Key, dotted
from trouper.networks.settings import HeadSettings, InitSettings
from trouper.spec import reach
from trouper.spec.draft import Draft, relocated_text
from trouper.spec.job import Job
from trouper.storage import hub
from trouper.storage.checkpoints import SavedPolicy
from trouper.storage.run_folder import RunFolder
from trouper.training.consent import ConsentCheck

RunLike = str | os.PathLike[str]

JOB_SCHEME = "job:"  # before the id of a job on the same job service


def is_on_the_hub(run: RunLike) -> bool:
    return os.fspath(run).startswith(hub.SCHEME)


def head_of(saved: SavedPolicy, job: Job) -> HeadSettings:
    """Gives the action head of a saved policy, whose `job` this is."""
    return saved.head or job.algorithm.head(saved.spaces.action)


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
class Untrusted:
    """The modules, files and variables that a run's job names, and that the user has not consented to."""

    run: str = ""
    named: tuple[tuple[Key, str], ...] = ()

    def refuse_any_in(self, job: Job, sections: Collection[str] = Job.model_fields) -> None:
        """The user's overrides may have replaced them in this job."""
        kept = set(reach.needing_trust(job))
        wanted = [
            f"{text!r:.100} ({dotted(key)!r:.60})"
            for key, text in self.named
            if (key, text) in kept and key[0] in sections
        ]
        if wanted:
            raise JobError(
                f"{self.run} would import or open {', '.join(wanted[:10])}, and so could do anything that you can. "
                "If you trust its author, add --trust-code; in Python, or beside `run` in a job, set trust_code"
            )


@dataclass(frozen=True)
class SavedRun:
    name: str  # which finds the same files again, from any working folder
    folder: RunFolder
    trusted: bool  # whether the user has given consent

    @staticmethod
    def open(run: RunLike, trust_code: bool = False) -> "SavedRun":
        if is_on_the_hub(name := os.fspath(run)):
            path, address = hub.download(hub.Address.parse(name), with_code=trust_code)
            return SavedRun(str(address), RunFolder(path), trust_code)
        if name.startswith(JOB_SCHEME) and not os.path.exists(name):
            raise JobError(f"{name} is for a submitted job's continue_from; here, `trouper jobs download` it first")
        return SavedRun(os.path.abspath(os.path.expanduser(name)), RunFolder.existing(run), trust_code)

    @staticmethod
    def named_by(wanted: InitSettings, folder: Path | None) -> "SavedRun":
        """A relative path starts from the `folder` of the job's file, or else from the working folder."""
        beside = folder / os.path.expanduser(wanted.run) if folder and not is_on_the_hub(wanted.run) else None
        return SavedRun.open(beside if beside and beside.exists() else wanted.run, wanted.trust_code)

    def policy(self, which: str | int | None) -> SavedPolicy:
        """Its networks are safe to build. To build its env too, first `require_consent`."""
        return self.policy_and_untrusted(which)[0]

    def policy_and_untrusted(self, which: str | int | None) -> tuple[SavedPolicy, Untrusted]:
        saved = self._saved(which)
        untrusted = self.untrusted(self.draft(saved).job(), saved.run_folder)
        return with_jobs(saved, lambda text: self._confined(text, saved.run_folder)), untrusted

    def draft(self, saved: SavedPolicy) -> Draft:
        return Draft.from_text(saved.job, f"the job of {self.name}")

    def require_consent(self, saved: SavedPolicy, ours: Job) -> None:
        """For what the job of one of its policies names, unless the user's overrides have replaced that."""
        if not self.trusted:
            self.policy_and_untrusted(saved.env_steps)[1].refuse_any_in(ours)

    def untrusted(self, job: Job, trained_in: str | None) -> Untrusted:
        if self.trusted:
            return Untrusted()
        on_the_hub = is_on_the_hub(self.name)
        named = reach.needing_trust(job) if on_the_hub else ConsentCheck(job, self.folder, trained_in).named()
        return Untrusted(self.name, tuple(dict.fromkeys(named)))

    def module_paths(self, job: Job, trained_in: str | None) -> list[str]:
        """Those that its job may search. Even a job that names no module could have one take a library's place."""
        code = self.folder.path / hub.CODE
        own = [str(code)] if self.trusted and code.is_dir() and str(code) not in job.module_paths else []
        if is_on_the_hub(self.name):
            return own
        brought = [] if self.trusted else ConsentCheck(job, self.folder, trained_in).folders()
        return [*own, *(folder for folder in job.module_paths if folder not in brought)]

    def _saved(self, which: str | int | None) -> SavedPolicy:
        saved = self.folder.checkpoints.policy(which)
        return saved if is_on_the_hub(self.name) else relocated(saved, self.folder)

    def _confined(self, text: str, trained_in: str | None) -> str:
        job = (draft := Draft.from_text(text, f"the job of {self.name}")).job()
        self.untrusted(job, trained_in).refuse_any_in(job, ["network"])
        folders = self.module_paths(job, trained_in)
        return text if tuple(folders) == job.module_paths else draft.override({"module_paths": folders}).text()
