"""A submitted job is data: the code that it may import and the paths that it may name are the operator's choice."""

import inspect
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trouper.envs.settings import EnvSettings
from trouper.errors import JobError, Key, RunError
from trouper.jobs.errors import NotAllowed
from trouper.jobs.record import Data
from trouper.networks.settings import InitSettings
from trouper.spec.draft import Draft
from trouper.spec.explain import dotted
from trouper.spec.job import Job
from trouper.storage.run_folder import RunFolder
from trouper.user_code import UserCode

_RECIPES = "trouper.recipes"
_WRAPPERS = "gymnasium.wrappers"
# Those of Gymnasium's that take no path or function, and open no window.
_HARMLESS_WRAPPERS = {
    *("AddWhiteNoise", "AtariPreprocessing", "ClipAction", "ClipReward", "DelayObservation", "DiscretizeAction"),
    *("DiscretizeObservation", "FilterObservation", "FlattenObservation", "FrameStackObservation"),
    *("GrayscaleObservation", "MaxAndSkipObservation", "NormalizeObservation", "NormalizeReward", "OrderEnforcing"),
    *("RecordEpisodeStatistics", "RescaleAction", "RescaleObservation", "ReshapeObservation", "ResizeObservation"),
    *("StickyAction", "TimeAwareObservation", "TimeLimit"),
}
_PATH_KEY = re.compile(r"(?i)(^|_)(file|path|dir|folder|url|uri)(name)?s?($|_)")
_PATH_TEXT = re.compile(r"(?i)[/\\]|^[~.]|\.[a-z]\w{0,10}$|(file|path)(name)?\s*=")
_CODE_TEXT = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.-]*")
_ENV_ID = re.compile(r"\w+/[\w-]+-v\d+")


class Permissions(Data):
    modules: tuple[str, ...] = ()  # with their submodules
    paths: tuple[str, ...] = ()  # with all below them
    code: bool = False  # whether a job may bring its own, which can then do anything

    def require(self, job: Job, has_code: bool) -> None:
        """Imports nothing."""
        if has_code:
            if not self.code:
                raise NotAllowed("this server takes no code with a job; its operator can start it with --allow-code")
            return
        if job.module_paths and not self.code:
            raise NotAllowed(
                "module_paths chooses the code that is imported; leave it out, or have the operator add --allow-code",
                ("module_paths",),
            )
        for key, name in (*_callables(job), *_registering(job)):
            self._require_module(key, name)
        for key, origin in _origins(job):
            self._require_path(key, origin.run)
        for key, value in _arguments(job):
            for inner, text in _texts(key, value):
                if _CODE_TEXT.fullmatch(text):
                    self._require_module(inner, text)
                elif _is_path(inner, text):
                    self._require_path(inner, text)

    def require_definitions(self, job: Job) -> None:
        """Imports the job's modules. What one of them only imports, as by `from os import system`, isn't allowed."""
        named = list(_callables(job))
        for key, old in _jobs_of_origins(job):  # Their encoders come with their weights.
            if old.network.own_encoder:
                self._require_module(key, old.network.encoder)
                if not self.code and set(old.module_paths) - {os.getcwd()}:
                    message = "was trained with modules from other folders than the server's, which needs --allow-code"
                    raise NotAllowed(f"{dotted(key)} {message}", key)
                named.append((key, old.network.encoder))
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

    def _require_path(self, key: Key, path: str) -> None:
        if os.path.isabs(path) and "\0" not in path:
            real = Path(os.path.realpath(path))
            if any(real.is_relative_to(os.path.realpath(allowed)) for allowed in self.paths):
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


def _envs(job: Job) -> Iterator[tuple[Key, EnvSettings]]:
    yield ("env",), job.env
    yield from ((("rollout", "shards", i, "env"), g.env) for i, g in enumerate(job.rollout.groups) if g.env)


def _policies(job: Job) -> dict[str, Any]:
    return job.policies if isinstance(job.policies, dict) else {}


def _registering(job: Job) -> Iterator[tuple[Key, str]]:
    """The ids that import a module."""
    return (((*key, "id"), env.id) for key, env in _envs(job) if env.id and ":" in env.id)


def _callables(job: Job) -> Iterator[tuple[Key, str]]:
    """Each `module:name` that will be called."""
    named: list[tuple[Key, str | None]] = [
        (("algorithm", "name"), job.algorithm.name),
        (("network", "encoder"), job.network.encoder),
        (("evaluation", "opponent"), job.evaluation.opponent if job.evaluation else None),
        *((("policies", name, "scripted"), policy.scripted) for name, policy in _policies(job).items()),
    ]
    for key, env in _envs(job):
        named.append(((*key, "factory"), env.factory))
        for i, wrapper in enumerate(env.wrappers):
            name = wrapper.name if ":" in wrapper.name else f"{_WRAPPERS}:{wrapper.name}"
            if name.removeprefix(f"{_WRAPPERS}:") not in _HARMLESS_WRAPPERS:
                named.append(((*key, "wrappers", i), name))
    return ((key, name) for key, name in named if name and ":" in name)


def starts_from_runs(job: Job) -> bool:
    return any(_origins(job))


def _origins(job: Job) -> Iterator[tuple[Key, InitSettings]]:
    if job.network.init_from:
        yield ("network", "init_from"), job.network.init_from
    yield from ((("policies", name, "frozen"), p.frozen) for name, p in _policies(job).items() if p.frozen)


def _jobs_of_origins(job: Job) -> Iterator[tuple[Key, Job]]:
    for key, origin in _origins(job):
        texts: list[str | None] = []
        with suppress(
            JobError, RunError
        ):  # The plan reports a run that can't be read, unless a resume has no need of it.
            saved = RunFolder.existing(origin.run).checkpoints.policy(origin.checkpoint)
            texts = [saved.job, *(role.frozen_job for role in (saved.roles or {}).values())]
        yield from ((key, Draft.from_text(text, origin.run).job()) for text in texts if text)


def _arguments(job: Job) -> Iterator[tuple[Key, Any]]:
    """What is handed to code that isn't ours."""
    yield ("algorithm",), job.algorithm.model_extra
    yield ("network", "encoder_kwargs"), job.network.encoder_kwargs
    yield from ((("policies", name, "kwargs"), policy.kwargs) for name, policy in _policies(job).items())
    for key, env in _envs(job):
        yield (*key, "kwargs"), env.kwargs
        yield from (((*key, "wrappers", i, "kwargs"), wrapper.kwargs) for i, wrapper in enumerate(env.wrappers))
        if env.source == "openspiel":  # whose ids hold parameters
            yield (*key, "id"), env.id


def _texts(key: Key, value: Any) -> Iterator[tuple[Key, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list | tuple):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts((*key, name if isinstance(name, int) else str(name)), inner)


def _is_path(key: Key, text: str) -> bool:
    name = next(part for part in reversed(key) if isinstance(part, str))
    return bool(text and (_PATH_KEY.search(name) or (_PATH_TEXT.search(text) and not _ENV_ID.fullmatch(text))))
