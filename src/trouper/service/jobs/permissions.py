"""A submitted job is data: the code, paths and variables that it may name are the operator's choice."""

import inspect
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trouper.datasets.settings import is_id
from trouper.errors import JobError, Key, RunError, dotted
from trouper.service.jobs.data import Data
from trouper.service.jobs.errors import NotAllowed
from trouper.spec import reach
from trouper.spec.draft import Draft
from trouper.spec.job import Job
from trouper.training.saved_runs import JOB_SCHEME, SavedRun, is_on_the_hub
from trouper.user_code import UserCode
from trouper.variables import named_in

_RECIPES = "trouper.recipes"


class Permissions(Data):
    modules: tuple[str, ...] = ()  # with their submodules
    paths: tuple[str, ...] = ()  # with all below them
    variables: tuple[str, ...] = ()
    code: bool = False  # whether a job may bring its own, which can then do anything

    def require(self, job: Job, has_code: bool) -> None:
        """Imports nothing."""
        for key, name in reach.variables(job):
            self._require_variable(key, name)
        if has_code:
            if not self.code:
                raise NotAllowed("this server takes no code with a job; its operator can start it with --allow-code")
            return
        if job.module_paths and not self.code:
            raise NotAllowed(
                "module_paths chooses the code that is imported; leave it out, or have the operator add --allow-code",
                ("module_paths",),
            )
        for key, name in reach.imports(job):
            self._require_module(key, name)
        for key, origin in reach.origins(job):
            if is_on_the_hub(origin.run):
                self._require_owner(key, origin.run, origin.trust_code)
            elif not (key == ("continue_from",) and parent_job(job)):
                self._require_path(key, origin.run)
        for key, path in (*reach.paths(job), *(named for named in reach.datasets(job) if not is_id(named[1]))):
            self._require_path(key, path)

    def require_definitions(self, job: Job) -> None:
        """Imports the job's modules. What one of them only imports, as by `from os import system`, isn't allowed."""
        named = list(reach.callables(job))
        for key, old in _jobs_of_origins(job):  # Their networks come with their weights.
            for own in old.network.own_modules:
                self._require_module(key, own.name)
                for name in named_in(own.kwargs):
                    self._require_variable(key, name)
                if not self.code and set(old.module_paths) - {os.getcwd()}:
                    message = "was trained with modules from other folders than the server's, which needs --allow-code"
                    raise NotAllowed(f"{dotted(key)} {message}", key)
                named.append((key, own.name))
        for key, name in named:
            found = UserCode([os.getcwd()]).find(name, key)
            if (inspect.isclass(found) or inspect.isroutine(found)) and not self._allows(home := found.__module__):
                raise NotAllowed(f"{dotted(key)}: {name} is defined in {home}, {_ask_for(home)}", key)

    def _allows(self, module: str) -> bool:
        return any(f"{module}.".startswith(f"{allowed}.") for allowed in (*self.modules, _RECIPES))

    def _require_module(self, key: Key, name: str) -> None:
        module, _, attribute = name.partition(":")
        if not (self._allows(module) and all(map(str.isidentifier, module.split(".")))):
            raise NotAllowed(f"{dotted(key)} imports {module!r:.100}, {_ask_for(module)}", key)
        if "__" in module or ":" in attribute or (key[-1] != "id" and not re.fullmatch(r"[^\W_]\w*", attribute)):
            raise NotAllowed(f"{dotted(key)} must name something public at the top level of its module", key)

    def _require_variable(self, key: Key, name: str) -> None:
        if name not in self.variables:
            raise NotAllowed(
                f"{dotted(key)} names the environment variable {name:.100}, which this server doesn't allow; its "
                f"operator can add --allow-variable {name:.100}",
                key,
            )

    def _require_owner(self, key: Key, address: str, trust_code: bool) -> None:
        if trust_code and not self.code:
            raise NotAllowed(f"{dotted(key)}.trust_code needs a server that was started with --allow-code", key)
        allowed = (place.rstrip("/") for place in self.paths if is_on_the_hub(place))
        if not any(f"{address.partition('@')[0]}/".startswith(f"{place}/") for place in allowed):
            message = "is on the Hub, which this server doesn't read; its operator can add --allow-path hf://OWNER"
            raise NotAllowed(f"{dotted(key)} {message}", key)

    def _require_path(self, key: Key, path: str) -> None:
        if os.path.isabs(path) and "\0" not in path:
            real = Path(os.path.realpath(path))
            if any(real.is_relative_to(os.path.realpath(allowed)) for allowed in self.paths if os.path.isabs(allowed)):
                return
        raise NotAllowed(
            f"{dotted(key)} names a path ({path!r:.100}). On this server, that must be absolute, and in a folder that "
            "its operator has allowed with --allow-path",
            key,
        )


def _ask_for(module: str) -> str:
    return (
        f"which this server doesn't allow; its operator can add --allow-module {module:.100}, or --allow-code for "
        "`submit --code DIR`"
    )


def _jobs_of_origins(job: Job) -> Iterator[tuple[Key, Job]]:
    for key, origin in reach.origins(job):
        texts: list[str | None] = []
        # The plan reports a run that can't be read, unless a resume has no need of it.
        with suppress(JobError, RunError):
            saved = SavedRun.named_by(origin, None).policy(origin.checkpoint)
            texts = [saved.job, *(role.frozen_job for role in (saved.roles or {}).values())]
        yield from ((key, Draft.from_text(text, origin.run).job()) for text in texts if text)


def parent_of(text: str) -> str | None:
    return parent_job(Draft.from_text(text, "job").job())


def parent_job(job: Job) -> str | None:
    """The id of the job on this service that it continues from."""
    run = job.continue_from.run if job.continue_from else ""
    return run.removeprefix(JOB_SCHEME) if run.startswith(JOB_SCHEME) else None
