"""What a job reaches for outside itself: the modules that it imports, and the paths and variables that it names."""

import re
from collections.abc import Iterator
from typing import Any

from trouper.algorithms.configs import OWN, kind_of
from trouper.envs.settings import EnvSettings
from trouper.errors import Key
from trouper.networks.settings import InitSettings
from trouper.objects import is_from_caller, is_placeholder
from trouper.spec.job import Job
from trouper.variables import is_reference, named_in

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


def imports(job: Job) -> Iterator[tuple[Key, str]]:
    """Each `module:name` that is imported, or that code which isn't ours might import."""
    yield from callables(job)
    yield from (((*key, "id"), env.id) for key, env in _envs(job) if env.id and ":" in env.id)
    yield from ((key, text) for key, text in argument_texts(job) if _CODE_TEXT.fullmatch(text))


def callables(job: Job) -> Iterator[tuple[Key, str]]:
    """Each `module:name` that will be called."""
    return ((key, name) for key, name in _code(job) if not is_placeholder(name))


def from_caller(job: Job) -> Iterator[tuple[Key, str]]:
    """The placeholders of its objects, and the names that the caller's own script defines."""
    yield from ((key, name) for key, name in _code(job) if is_from_caller(name))
    yield from ((key, text) for key, text in argument_texts(job) if is_placeholder(text))


def _code(job: Job) -> Iterator[tuple[Key, str]]:
    named: list[tuple[Key, str | None]] = [
        (("algorithm", "name"), job.algorithm.name),
        (("algorithm", "symmetry"), job.algorithm.named_symmetry),
        *((own.key, own.name) for own in job.network.own_modules),
        (("evaluation", "opponent"), job.evaluation.opponent if job.evaluation else None),
        *((("policies", name, "scripted"), policy.scripted) for name, policy in _policies(job).items()),
        *((("callbacks", i), callback.name) for i, callback in enumerate(job.callbacks)),
    ]
    for key, env in _envs(job):
        named.append(((*key, "factory"), env.factory))
        for i, wrapper in enumerate(env.wrappers):
            name = wrapper.name if ":" in wrapper.name else f"{_WRAPPERS}:{wrapper.name}"
            if name.removeprefix(f"{_WRAPPERS}:") not in _HARMLESS_WRAPPERS:
                named.append(((*key, "wrappers", i), name))
    return ((key, name) for key, name in named if name and ":" in name)


def paths(job: Job) -> Iterator[tuple[Key, str]]:
    """What looks like one, among the arguments of code that isn't ours."""
    texts = argument_texts(job)
    return ((key, text) for key, text in texts if not _CODE_TEXT.fullmatch(text) and is_path(key, text))


def variables(job: Job) -> Iterator[tuple[Key, str]]:
    """The environment variables that it names."""
    return ((key, name) for key, text in argument_texts(job) for name in named_in(text))


def needing_trust(job: Job) -> list[tuple[Key, str]]:
    """The modules, paths and variables that it names, which a stranger's job may use only with consent."""
    return [*imports(job), *paths(job), *variables(job), *((key, teacher.run) for key, teacher in teachers(job))]


def teachers(job: Job) -> Iterator[tuple[Key, InitSettings]]:
    """The run that it learns from, which a resume reads again."""
    if teacher := job.algorithm.named_teacher:
        yield ("algorithm", "teacher"), teacher


def origins(job: Job) -> Iterator[tuple[Key, InitSettings]]:
    """The earlier runs that it starts from."""
    named: list[tuple[Key, InitSettings | None]] = [
        (("continue_from",), job.continue_from),
        (("network", "init_from"), job.network.init_from),
        *teachers(job),
        *((("policies", name, "frozen"), policy.frozen) for name, policy in _policies(job).items()),
    ]
    return ((key, origin) for key, origin in named if origin)


def datasets(job: Job) -> Iterator[tuple[Key, str]]:
    yield from ((("dataset",), name) for name in (job.dataset.names if job.dataset else ()))
    yield from (((*key, "id"), env.name) for key, env in _envs(job) if env.source == "minari")


def _envs(job: Job) -> Iterator[tuple[Key, EnvSettings]]:
    yield ("env",), job.env
    if job.evaluation and job.evaluation.env:
        yield ("evaluation", "env"), job.evaluated_env
    yield from ((("rollout", "shards", i, "env"), g.env) for i, g in enumerate(job.rollout.groups) if g.env)


def _policies(job: Job) -> dict[str, Any]:
    return job.policies if isinstance(job.policies, dict) else {}


def argument_texts(job: Job) -> Iterator[tuple[Key, str]]:
    if kind_of(job.algorithm) == OWN:
        yield from _texts(("algorithm",), job.algorithm.model_dump(exclude={"name"}))
    for key, kwargs in job.network.all_kwargs().items():
        yield from _texts(("network", *key), kwargs)
    for name, policy in _policies(job).items():
        yield from _texts(("policies", name, "kwargs"), policy.kwargs)
    for i, callback in enumerate(job.callbacks):
        yield from _texts(("callbacks", i, "kwargs"), callback.kwargs)
    for key, env in _envs(job):
        yield from _texts((*key, "kwargs"), env.kwargs)
        for i, wrapper in enumerate(env.wrappers):
            yield from _texts((*key, "wrappers", i, "kwargs"), wrapper.kwargs)
        if env.source == "openspiel":  # whose ids hold parameters
            yield (*key, "id"), env.name


def _texts(key: Key, value: Any) -> Iterator[tuple[Key, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list | tuple):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts((*key, name if isinstance(name, int) else str(name)), inner)


def is_path(key: Key, text: str) -> bool:
    if is_reference(text) or is_placeholder(text):
        return False
    name = next(part for part in reversed(key) if isinstance(part, str))
    return bool(text and (_PATH_KEY.search(name) or (_PATH_TEXT.search(text) and not _ENV_ID.fullmatch(text))))
