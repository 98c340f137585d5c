"""A job as the user gave it: from a file, a recipe or a dict, with KEY=VALUE overrides."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trouper.errors import JobError, Key, dotted
from trouper.hints import nearest
from trouper.objects import is_from_caller, short_name
from trouper.recipes import recipes
from trouper.secrecy import Secrets
from trouper.settings import as_list
from trouper.spec import syntax
from trouper.spec.data_paths import relocated
from trouper.spec.explain import explain, without_repeats
from trouper.spec.job import Job
from trouper.spec.python_data import plain
from trouper.storage.run_folder import RunFolder

JobLike = str | os.PathLike[str] | Mapping[str, Any] | Job
Overrides = Mapping[str, Any] | Iterable[str]

_MOST_ERRORS = 10
_SHORT_FORMS: dict[Key, str] = {
    ("env",): "id",
    ("algorithm",): "name",
    ("network", "init_from"): "run",
    ("continue_from",): "run",
    ("dataset",): "names",
    ("league",): "scheme",
    ("tracking", "wandb"): "project",
}


class Draft:
    """Unvalidated job data, and where each key came from."""

    def __init__(self, data: Any, origin: str = "", folder: Path | None = None) -> None:
        if not isinstance(data, dict):
            found = "is empty" if data is None else f"holds {data!r:.60}"
            raise JobError(f"{origin}: {found}, but a job is keys and values, such as `env: CartPole-v1`")
        self._data = data
        if "league" in data and data["league"] is None:  # A heading with nothing under it means the defaults.
            data["league"] = {}
        self._places: dict[Key, str] = {(): origin}
        self.folder = folder  # of the job's file
        self.objects: dict[str, Any] = {}  # by their placeholders in the data

    @staticmethod
    def of(job: JobLike | None) -> "Draft":
        if isinstance(job, str | os.PathLike):
            return Draft.from_file(_find(os.fspath(job)))
        if job is None or isinstance(job, Mapping | Job):
            objects = job.objects.as_dict() if isinstance(job, Job) else {}
            data = plain(job or {}, (), objects)
            if isinstance(job, Job) and not job.league:  # As None, it would be read as a heading with no keys.
                data.pop("league", None)
            if isinstance(job, Job) and not job.names_its_algorithm:
                del data["algorithm"]["name"]
            draft = Draft(data)
            draft.objects = objects
            return draft
        raise JobError(f"a job is a path, a recipe's name, a dict or a trouper.Job, not {type(job).__name__}")

    @staticmethod
    def from_file(path: Path) -> "Draft":
        """A run's own job.yaml follows the run into a copy of its project."""
        run, text = RunFolder(path.parent), read_text(path)
        if run.job_file == path.absolute():
            text = relocated_text(text, run.provenance().get("run_folder"), run.path)
        return Draft.from_text(text, str(path), path.absolute().parent)

    @staticmethod
    def from_text(text: str, origin: str, folder: Path | None = None) -> "Draft":
        return Draft.from_parsed(syntax.parse(text, origin), origin, folder)

    @staticmethod
    def from_parsed(parsed: syntax.Parsed, origin: str, folder: Path | None) -> "Draft":
        draft = Draft(parsed.data, origin, folder)
        draft._places |= {key: f"{origin}:{line}" for key, line in parsed.lines.items()}
        return draft

    def override(self, assignments: Overrides) -> "Draft":
        """Replaces what is at each dotted key. Sections are set before the keys inside them."""
        if isinstance(assignments, Mapping):
            keys = {name: _with_index(tuple(name.split("."))) for name in assignments}
            changes = [(name, plain(value, keys[name], self.objects), name) for name, value in assignments.items()]
        else:
            changes = [_read_assignment(text) for text in assignments]
        for name, value, place in sorted(changes, key=lambda change: change[0].count(".")):
            self.set(tuple(name.split(".")), value, place)
        return self

    def add_callbacks(self, callbacks: Any, replacing: bool = False) -> "Draft":
        """They come after the job's own. `replacing` first removes those that a caller gave, or of the same names."""
        if callbacks is None:
            return self
        given, kept = list(as_list(callbacks)), [dict(own) for own in self.job().callbacks]
        if replacing:
            names = {short_name(own) for own in given}
            kept = [own for own in kept if not (is_from_caller(own["name"]) or own["name"].rpartition(":")[2] in names)]
        added = [plain(own, ("callbacks", i), self.objects) for i, own in enumerate(given, len(kept))]
        self._data["callbacks"] = kept + added
        return self

    def text(self) -> str:
        """With the overrides in it, and no default filled in."""
        return syntax.dump(self._data)

    def secrets(self, known: Iterable[str] = ()) -> Secrets:
        """With the credentials that this job holds, and the values of the variables that it names."""
        return Secrets(known, self._data)

    def without_secrets(self) -> "Draft":
        """Each credential gives way to a variable's name, so that it is still a job that can be trained."""
        return Draft(self.secrets().as_variables(self._data), self._places[()], self.folder)

    def job(self) -> Job:
        try:
            return Job.model_validate(self._data, context=self.objects)
        except ValidationError as failure:
            # An unknown key comes first, because it is often why another is missing.
            errors = sorted(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
            explained = (explain(error, self._data) for error in errors[:_MOST_ERRORS])
            raise JobError("\n".join(without_repeats(self._at(*pair) for pair in explained))) from None

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Adds the file and line to the errors of later checks that name a key."""
        try:
            yield
        except JobError as error:
            if error.key:
                error.args, error.key = (self._at(error.key, str(error)),), ()
            raise

    def _at(self, key: Key, message: str) -> str:
        place = next(self._places[key[:n]] for n in range(len(key), -1, -1) if key[:n] in self._places)
        return f"{place}: {message}" if place else message

    def set(self, key: Key, value: Any, place: str = "") -> None:
        """An error at this key will name the `place`."""
        if "" in key or len(key) > syntax.MOST_DEPTH:
            raise JobError(f"{place}: write KEY=VALUE, such as algorithm.lr=1e-3")
        key = _with_index(key)
        self._places = {k: where for k, where in self._places.items() if k[: len(key)] != key} | {key: place}
        section: Any = self._data
        for depth, name in enumerate(key[:-1], 1):
            inner = section.get(name) if isinstance(section, dict) else section[name]
            if isinstance(inner, str) and (short := _SHORT_FORMS.get(_without_group(key[:depth]))):
                inner = {short: inner}
            if isinstance(key[depth], int) and not isinstance(inner, list | tuple):
                raise JobError(f"{place}: this job's rollout.shards is not a list of groups; set the whole of it")
            if not isinstance(inner, list | tuple):
                section[name] = dict(inner) if isinstance(inner, dict) else {}  # a copy, since it may be an alias
            elif key[depth] in range(len(inner)) and depth + 1 < len(key):
                section[name] = list(inner)
            else:
                raise JobError(f"{place}: {dotted(key[:depth])} is a list of {len(inner)}; set the whole of it")
            section = section[name]
            self._places.setdefault(key[:depth], place)
        section[key[-1]] = value


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return syntax.decode(file.read(syntax.MOST_BYTES + 1), str(path))
    except OSError as error:
        raise JobError(f"{path}: can't be read: {error.strerror}") from None


def _without_group(key: Key) -> Key:
    """An env's keys are the same wherever the job names it."""
    return key[3:] if key[:2] == ("rollout", "shards") else key[1:] if key[:2] == ("evaluation", "env") else key


def _with_index(key: Key) -> Key:
    """`rollout.shards.1.device` is a key of the second group."""
    if key[:2] == ("rollout", "shards") and len(key) > 3 and re.fullmatch("[0-9]{1,4}", str(key[2])):
        return (*key[:2], int(key[2]), *key[3:])
    return key


def job_text(job: Job) -> str:
    """The job as a file that reads back as the same job."""
    data = job.model_dump(mode="json", exclude={"env": {"kwargs"}, "evaluation": {"env": {"kwargs"}}})
    # Arguments stay as they are: the user's code can tell a tuple from a list.
    for (*side, name), kwargs in job.network.all_kwargs().items():
        (data["network"][side[0]] if side else data["network"])[name] = kwargs
    data["league"] = data["league"] or False
    data["algorithm"] |= job.algorithm.model_extra or {}
    for name, policy in job.policies.items() if isinstance(job.policies, dict) else ():
        data["policies"][name]["kwargs"] = policy.kwargs
    for written, callback in zip(data["callbacks"], job.callbacks, strict=True):
        written["kwargs"] = callback.kwargs
    envs: list[tuple[Any, Any]] = [(data["env"], job.env)]
    if job.evaluation and job.evaluation.env:
        envs.append((data["evaluation"]["env"], job.evaluation.env))
    if isinstance(groups := job.rollout.shards, tuple):
        envs += [(written["env"], g.env) for written, g in zip(data["rollout"]["shards"], groups, strict=True) if g.env]
    for section, env in envs:
        section["kwargs"] = env.kwargs
        for written, wrapper in zip(section["wrappers"] or (), env.wrappers or (), strict=True):
            written["kwargs"] = wrapper.kwargs
    return syntax.dump(data)


def relocated_text(text: str, before: str | None, now: Path) -> str:
    """The job of a run whose folder was at `before`, with the paths that it has in its place `now`."""
    if before and before != os.path.abspath(now):
        with suppress(JobError):  # Whoever reads the job reports that.
            job = Draft.from_text(text, "").job()
            if (moved := relocated(job, Path(before), Path(os.path.abspath(now)))) != job:
                return job_text(moved)
    return text


def _read_assignment(text: str) -> tuple[str, Any, str]:
    name, equals, value = text.partition("=")
    place = f"argument {shlex.quote(text[:80])}"
    if not equals:
        raise JobError(f"{place}: write KEY=VALUE with no spaces, such as algorithm.lr=1e-3")
    return name.strip(), syntax.parse(value, place, name_lines=False).data, place


def _find(name: str) -> Path:
    path = Path(os.path.expanduser(name))
    if name in recipes() and not os.path.isfile(path):
        return recipes()[name]
    if os.path.isdir(path):
        raise JobError(f"{name} is a folder; give a job file, or go on with a run by `trouper resume`")
    if os.path.exists(path):
        return path
    nearby = [str(other) for suffix in ("yaml", "yml", "json") for other in Path().glob(f"*.{suffix}")]
    meant = nearest(name, [*recipes(), *nearby])
    advice = f"did you mean {meant}?" if meant else "see `trouper recipes`, or name an env by env=ID"
    raise JobError(f"no job file or recipe is named {name!r}; {advice}")
