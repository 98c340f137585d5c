"""Checkpoints: folders that appear whole or not at all, and that can tell when they are damaged."""

import hashlib
import json
import logging
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, StrictInt
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from trouper.actions import Frozen
from trouper.agents import MAIN, final_player, prefix
from trouper.arrays import State, Tree
from trouper.errors import JobError, RunError
from trouper.networks.settings import HeadSettings
from trouper.spaces import Spaces
from trouper.storage import migrations
from trouper.storage import state as nested
from trouper.storage.files import Damaged, read_bytes, sync, write_durably
from trouper.storage.segments import Segments
from trouper.weights import Weights

log = logging.getLogger(__name__)
T = TypeVar("T")

FORMAT_VERSION = 3
_MANIFEST, _WEIGHTS, _STATE = "manifest.json", "weights.safetensors", "state.safetensors"
_NAME = re.compile(r"step-(\d{12,})")


class SavedRole(Frozen):
    """One network of a run with several agents."""

    agents: tuple[str, ...]
    spaces: Spaces
    frozen_job: str | None  # the job that trained it, if this one didn't
    head: HeadSettings | None = None  # as in `SavedPolicy`


_Step = Annotated[StrictInt, Field(ge=0)]
_Checksum = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class _Manifest(BaseModel):
    format_version: int
    env_steps: _Step
    weights_version: _Step
    best_step: _Step | None
    job: str
    spaces: Spaces
    roles: dict[str, SavedRole] = {}
    run_folder: str | None = None
    head: HeadSettings | None = None
    files: dict[str, _Checksum]
    segments: list[list[_Checksum]] | None = None
    state: dict[str, Any]


@dataclass(frozen=True)
class SavedPolicy:
    """The part of a checkpoint that acting needs."""

    env_steps: int
    job: str  # as in job.yaml
    spaces: Spaces
    weights: Weights
    best_step: int | None  # of the checkpoint with the best evaluation up to this one
    roles: dict[str, SavedRole] | None = None  # by policy, where there are several agents
    run_folder: str | None = None  # where it was saved, by which a copy of the project is recognised
    head: HeadSettings | None = None  # so that acting need not import the algorithm. Before version 3, the job gave it.
    name: str = ""  # of the one policy that `named` has picked out of several

    def algorithm_state(self, learner: State, name: str = "") -> State | None:
        """Picks that of this policy's algorithm out of the checkpoint's learner state, or that of a named team's."""
        own = learner["policies"].get(prefix(MAIN, name or self.name), {}) if "policies" in learner else learner
        state: State | None = own.get("algorithm")
        return state

    def playing(self, agent: str) -> "SavedPolicy":
        """The policy that played an agent of this name, or else the only one that learned."""
        found = (name for name, role in (self.roles or {}).items() if agent in role.agents)
        return self.named(next(found, None))

    def named(self, name: str | None) -> "SavedPolicy":
        """One policy, by its own name or an agent's. None is the only one that learned.

        `main` is that one too, but as it last played, where a league's result is an average.
        """
        if self.roles is None:
            if name is not None:
                raise JobError(f"this run has one policy, not one named {name!r}; leave out the name")
            return self
        if (name := None if name is None else str(name)) is None:  # An agent's may be a number.
            found = [own for own, role in self.roles.items() if not role.frozen_job]
        else:
            found = [name] if name in self.roles else [own for own, role in self.roles.items() if name in role.agents]
        if name == MAIN and not found:
            own = self.named(None)
            return replace(own, weights=self.weights.part(prefix(MAIN, own.name)))
        if len(found) != 1:
            problem = "several policies" if name is None else f"no network named {name!r}"
            raise JobError(f"this run has {problem}; name one of {', '.join(self.roles)}, or an agent that it plays")
        role, weights = self.roles[found[0]], self.weights.part(prefix(final_player(self.weights), found[0]))
        job = role.frozen_job or self.job
        return SavedPolicy(self.env_steps, job, role.spaces, weights, self.best_step, head=role.head, name=found[0])


@dataclass(frozen=True)
class Checkpoint:
    policy: SavedPolicy
    state: State
    segments: list[list[str]] | None = None  # each replay shard's, oldest first; None if it holds no replay


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.segments = Segments(folder / "replay")
        self.pinned: list[list[str]] = []  # the segments of a checkpoint that is only in memory so far

    def steps(self) -> list[int]:
        matches = (_NAME.fullmatch(path.name) for path in self.folder.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def save(self, checkpoint: Checkpoint, keep: int, replaces: int | None = None) -> None:
        """Adds a checkpoint, and then removes the step it `replaces` and all but the newest `keep` and the best."""
        policy, draft = checkpoint.policy, self.folder / ".draft"
        arrays: Tree = {}
        outline = nested.split(checkpoint.state, arrays)
        files = {_WEIGHTS: safetensors.save(policy.weights.unpack()), _STATE: safetensors.save(arrays)}
        manifest = {
            "format_version": FORMAT_VERSION,
            "env_steps": policy.env_steps,
            "weights_version": policy.weights.version,
            "best_step": policy.best_step,
            "job": policy.job,
            "spaces": policy.spaces.model_dump(mode="json"),
            "roles": {name: role.model_dump(mode="json") for name, role in (policy.roles or {}).items()},
            "run_folder": policy.run_folder,
            "head": policy.head and asdict(policy.head),
            "files": {name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
            "segments": checkpoint.segments,
            "state": outline,
        }
        files[_MANIFEST] = json.dumps({**manifest, "sha256": _digest(manifest)}).encode()
        shutil.rmtree(draft, ignore_errors=True)
        try:
            draft.mkdir(parents=True)
            for name, content in files.items():
                write_durably(draft / name, content)
            sync(draft)
            draft.rename(self._path(policy.env_steps))
        finally:  # On a full disk, this leaves room to say so.
            shutil.rmtree(draft, ignore_errors=True)
        sync(self.folder)
        kept = [step for step in self.steps() if step != replaces][-keep:]
        for step in set(self.steps()) - {*kept, policy.best_step}:
            shutil.rmtree(self._path(step).rename(draft))
        self.sweep_segments(checkpoint.segments or [])

    def sweep_segments(self, in_use: list[list[str]]) -> None:
        """Removes all but these, and those that a checkpoint lists."""
        listed = [*in_use, *self.pinned]
        for step in self.steps():
            with suppress(Damaged):
                listed += self._read_manifest(step).segments or []
        self.segments.keep_only(chain.from_iterable(listed))

    def latest(self, needs_replay: bool = True) -> Checkpoint:
        """The newest one that is whole, or whole but for a replay that isn't needed.

        For a damaged replay it goes back one checkpoint at most. Further back, the user may rather keep the weights.
        """
        newest = self._newest(self._read_all)
        if not (damage := self._replay_damage(newest)):
            return newest
        if not needs_replay:
            return replace(newest, segments=None)
        path, earlier = self._path(newest.policy.env_steps), [s for s in self.steps() if s < newest.policy.env_steps]
        with suppress(Damaged):
            if earlier and not self._replay_damage(previous := self._read_all(earlier[-1])):
                log.warning(f"checkpoint {path} is damaged ({damage}); using the one before")
                return previous
        raise RunError(
            f"the replay of {path} is damaged ({damage}). Restore it from a backup, or resume with "
            "replay.save=false to keep the weights and refill the replay"
        )

    def set_aside_after(self, step: int) -> None:
        """Renames the damaged checkpoints that `latest` passed over, so that their steps can be saved again."""
        for later in self.steps():
            if later > step:
                aside = tempfile.mkdtemp(prefix=f"damaged-{later}-", dir=self.folder)
                self._path(later).rename(Path(aside) / self._path(later).name)

    def policy(self, which: str | int | None) -> SavedPolicy:
        """The final weights, those that evaluated "best", or those of a step."""
        if which in (None, "final"):
            return self._newest(self._read_policy)
        if which == "best" and (which := self._newest(self._read_policy).best_step) is None:
            raise JobError("this run has no best checkpoint: only a job with an `evaluation` section keeps one")
        if isinstance(which, str) and which.isdecimal():
            which = int(which)
        if isinstance(which, str) or which not in self.steps():
            steps = ", ".join(map(str, self.steps())) or "none"
            raise JobError(f"no checkpoint {which!r} in {self.folder}; give final, best, or a step of: {steps}")
        with self._refusing_damage(which):
            return self._read_policy(which)

    def state(self, step: int) -> State:
        return self.whole(step, with_replay=False).state

    def whole(self, step: int, with_replay: bool = True) -> Checkpoint:
        with self._refusing_damage(step):
            checkpoint = self._read_all(step)
            if with_replay and (damage := self._replay_damage(checkpoint)):
                raise Damaged(damage)
        return checkpoint if with_replay else replace(checkpoint, segments=None)

    @contextmanager
    def _refusing_damage(self, step: int) -> Iterator[None]:
        try:
            yield
        except Damaged as damage:
            raise RunError(f"checkpoint {self._path(step)} is damaged: {damage}") from None

    def _newest(self, read: Callable[[int], T]) -> T:
        for step in reversed(self.steps()):
            try:
                return read(step)
            except Damaged as damage:
                log.warning(f"checkpoint {self._path(step)} is damaged ({damage}); trying the one before")
        raise RunError(f"{self.folder} holds no usable checkpoint; restore a backup, or train its job.yaml anew")

    def _read_policy(self, step: int) -> SavedPolicy:
        manifest = self._read_manifest(step)
        weights = Weights.pack(manifest.weights_version, self._read_arrays(step, _WEIGHTS, manifest))
        roles = manifest.roles or None
        return SavedPolicy(
            step, manifest.job, manifest.spaces, weights, manifest.best_step, roles, manifest.run_folder, manifest.head
        )

    def _read_all(self, step: int) -> Checkpoint:
        manifest = self._read_manifest(step)
        try:
            state = nested.merge(manifest.state, self._read_arrays(step, _STATE, manifest))
        except (KeyError, TypeError, RecursionError):
            raise Damaged(f"{_MANIFEST} names an array that {_STATE} lacks") from None
        if manifest.format_version == 1:
            state = migrations.from_version_1(state)
        if manifest.format_version <= 2:
            state = migrations.from_version_2(state)
        return Checkpoint(self._read_policy(step), state, manifest.segments)

    def _replay_damage(self, checkpoint: Checkpoint) -> str:
        try:
            for name in chain.from_iterable(checkpoint.segments or ()):
                self.segments.check(name)
        except Damaged as damage:
            return f"replay/{damage}"
        return ""

    def _read_manifest(self, step: int) -> _Manifest:
        try:
            manifest = json.loads(read_bytes(self._path(step) / _MANIFEST))
        except (ValueError, RecursionError):
            raise Damaged(f"{_MANIFEST} is not JSON") from None
        # A newer format is not damage: falling back past it would throw training away.
        version = manifest.get("format_version") if isinstance(manifest, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise JobError(
                f"{self._path(step)} has format version {version}, and this Trouper reads up to "
                f"{FORMAT_VERSION}; upgrade Trouper"
            )
        if version is None or manifest.pop("sha256", None) != _digest(manifest):
            raise Damaged(f"{_MANIFEST} fails its checksum")
        try:
            checked = _Manifest.model_validate(manifest)
        except (ValueError, TypeError):
            raise Damaged(f"{_MANIFEST} doesn't describe a checkpoint") from None
        if checked.env_steps != step:
            raise Damaged(f"{_MANIFEST} is that of step {checked.env_steps}")
        return checked

    def _read_arrays(self, step: int, name: str, manifest: _Manifest) -> Tree:
        try:
            return safetensors.load(read_bytes(self._path(step) / name, manifest.files[name]))
        except (KeyError, SafetensorError):
            raise Damaged(f"{name} is not the safetensors file of {_MANIFEST}") from None

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:012d}"


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
