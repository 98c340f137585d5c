"""Finding a dataset, and reading its episodes as a policy would have seen and played them."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trouper.actions import Ranges, parts
from trouper.arrays import Array, Tree
from trouper.datasets.settings import is_id
from trouper.errors import JobError
from trouper.extras import import_extra
from trouper.hints import suggest
from trouper.spaces import MASK, Leaf, Mismatch, Spaces

KEY = ("dataset",)
_METADATA = "data/metadata.json"


def minari_home() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets").absolute()


def locate(name: str, folder: Path | None) -> str:
    """An id among Minari's own datasets, or else a folder's absolute path. `folder` holds the job's file."""
    if is_id(name) and os.path.isfile(minari_home() / name / _METADATA):
        return name
    for base in filter(None, (folder, Path())):
        for path in (given := base / os.path.expanduser(name), given.parent if given.name == "data" else given):
            if os.path.isfile(path / _METADATA):
                return os.path.abspath(path)
    known = [path.parents[1].relative_to(minari_home()).as_posix() for path in minari_home().glob(f"**/{_METADATA}")]
    advice = suggest(name, known) or "; make one with `trouper eval RUN --record NAME-v0`, or `minari download` one"
    raise JobError(f"no Minari dataset {name!r:.200} is here or in {minari_home()}{advice}", KEY)


@dataclass(frozen=True)
class Episode:
    observations: Tree  # [T + 1, ...]
    actions: Array  # [T, ...], as a policy gives them
    rewards: Array
    terminated: Array  # [T]. Whatever else ended it was a truncation.
    clipped: float  # the share of the actions that lay outside the bounds


class Dataset:
    """By a name that `locate` gave."""

    def __init__(self, name: str) -> None:
        self.name, self._path = name, minari_home() / name / "data"

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self.name, "_path": self._path}

    @cached_property
    def storage(self) -> Any:
        storages = import_extra("minari.dataset.minari_storage", "offline", "a dataset", KEY)
        with self._reading():
            if not {"observation_space", "action_space"} <= self._metadata.keys():  # Minari would import its env.
                raise Mismatch("it doesn't state its spaces; write it again with Minari 0.5 or newer")
            return storages.MinariStorage.read(self._path)

    @cached_property
    def lengths(self) -> list[int]:
        storage = self.storage
        with self._reading():
            return [int(own["total_steps"]) for own in storage.get_episode_metadata(range(storage.total_episodes))]

    @property
    def env_spec(self) -> dict[str, Any]:
        """Of the env to evaluate on. It is plain data, and empty if there is none."""
        with suppress(ValueError, TypeError):
            return dict(json.loads(self._metadata.get("eval_env_spec") or self._metadata.get("env_spec", "")))
        return {}

    def raw(self, index: int) -> dict[str, Any]:
        with self._reading(index):
            (episode,) = self.storage.get_episodes([index])
        return dict(episode)

    def episode(self, index: int, spaces: Spaces) -> Episode:
        raw, length = self.raw(index), self.lengths[index]
        with self._reading(index):
            observations = {leaf.name: _read(leaf, raw, length) for leaf in spaces.leaves}
            if fault := spaces.find_fault(observations):
                raise Mismatch(f"at step {fault[0]}, {fault[1]}")
            rewards = np.asarray(raw["rewards"], np.float64).reshape(length)
            if not (finite := np.abs(rewards) <= np.finfo(np.float32).max).all():
                raise Mismatch(f"at step {finite.argmin()}, the reward is {rewards[finite.argmin()]}")
            actions, clipped = _actions(raw["actions"], length, spaces, observations.get(MASK))
            terminated = np.asarray(raw["terminations"], bool).reshape(length)
            return Episode(observations, actions, rewards, terminated, clipped)

    @cached_property
    def _metadata(self) -> dict[str, Any]:
        with self._reading():
            return dict(json.loads((self._path / "metadata.json").read_bytes()))

    @contextmanager
    def _reading(self, episode: int | None = None) -> Iterator[None]:
        place = f"the dataset {self.name}" + ("" if episode is None else f", episode {episode}")
        try:
            yield
        except JobError:
            raise
        except Mismatch as error:
            raise JobError(f"{place}: {error}", KEY) from None
        except ImportError as error:
            raise JobError(f'{place} needs more ({error}); run: pip install "trouper[offline]"', KEY) from None
        except Exception as error:  # Each of Minari's formats has its own.
            raise JobError(f"{place} can't be read ({type(error).__name__}: {error}); fetch it again", KEY) from None


def _read(leaf: Leaf, raw: dict[str, Any], length: int) -> Array:
    infos = raw["infos"] or {}
    if leaf.in_info and leaf.path[0] not in infos:
        return np.ones((length + 1, *leaf.shape), bool)
    return leaf.read(raw["observations"], infos, (length + 1,))


def _actions(recorded: Any, length: int, spaces: Spaces, masks: Array | None) -> tuple[Array, float]:
    try:
        columns = spaces.actions_from_env(recorded, length)
    except (ValueError, LookupError, TypeError):
        raise Mismatch("its actions are not finite, or not those of the env's action space") from None
    sizes = spaces.action.sizes
    if masks is not None:
        chosen = columns[:, : len(sizes)].astype(np.int64) + np.cumsum((0, *sizes[:-1]))
        if not (legal := np.take_along_axis(masks[:-1], chosen, 1).all(1)).all():
            raise Mismatch(f"at step {legal.argmin()}, its action_mask forbids its action")
    reach = np.full(spaces.columns, np.inf, np.float32)
    for part in parts(spaces.action):
        if isinstance(part.action, Ranges):
            reach[part.columns] = np.where(part.action.bounded, 1, np.inf)
    clipped = float((np.abs(columns) > 1.001 * reach).any(1).mean())
    return columns[:, 0].astype(np.int64) if spaces.action.kind == "discrete" else columns.clip(-reach, reach), clipped
