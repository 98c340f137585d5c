"""Writing episodes as a Minari dataset."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces as gym
from gymnasium.envs.registration import EnvSpec

from trouper.actions import Path as Keys
from trouper.arrays import Array, Tree
from trouper.datasets.reading import minari_home
from trouper.datasets.settings import is_id
from trouper.errors import JobError, RunError
from trouper.extras import import_extra
from trouper.spaces import MASK, MASK_KEY, Spaces


class Writer:
    def __init__(self, storage: Any, spaces: Spaces, path: Path) -> None:
        self._storage, self._spaces, self.path = storage, spaces, path

    def add(self, observations: Tree, actions: Array, rewards: Array, terminated: bool, truncated: bool) -> None:
        """One episode, with the policy's own actions and one observation more than those."""
        from minari.data_collector import EpisodeBuffer

        last, leaves = np.arange(len(rewards)) == len(rewards) - 1, self._spaces.leaves
        by_path = {leaf.path: observations[leaf.name] for leaf in leaves if not leaf.in_info}
        episode = EpisodeBuffer(
            observations=_nested(self._storage.observation_space, (), by_path, len(rewards) + 1),
            actions=self._spaces.action.to_env(actions),
            rewards=list(rewards),
            terminations=list(last & terminated),
            truncations=list(last & truncated),
            infos={MASK_KEY: observations[MASK].astype(np.int8)} if any(leaf.in_info for leaf in leaves) else {},
        )
        self._storage.update_episodes([episode])


def destination(name: str) -> Path:
    """An id goes among Minari's own datasets."""
    path = minari_home() / name if is_id(name) else Path(name).expanduser().absolute()
    if os.path.lexists(path):
        raise JobError(f"{path} exists; give --record another name, such as a later version")
    return path


@contextmanager
def writing(
    name: str, spaces: Spaces, declared: tuple[Any, Any], spec: EnvSpec | None, about: dict[str, str]
) -> Iterator[Writer]:
    """The dataset appears only if the block succeeds. `declared` are the env's own observation and action spaces."""
    minari, _ = (import_extra(module, "offline", "--record") for module in ("minari", "h5py"))
    from minari.dataset.minari_storage import MinariStorage

    if sequence := next((leaf for leaf in spaces.leaves if leaf.element), None):
        raise JobError(f"{sequence.label} is a Sequence, which a Minari dataset can't hold; pad it to a Box in the env")
    path, (observation_space, action_space) = destination(name), declared
    if any(leaf.pieces and not leaf.in_info for leaf in spaces.leaves):  # Its mask may be nested, and is kept flat.
        observation_space = gym.Dict({**observation_space, MASK_KEY: gym.MultiBinary(sum(spaces.action.sizes))})
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".recording-", dir=path.parent))
    except OSError as error:
        raise JobError(f"can't make {path}: {error.strerror}; give --record another place") from None
    try:
        (made := draft / "dataset").mkdir()
        storage = MinariStorage.new(made / "data", observation_space, action_space, spec, jpeg_encoding=False)
        own_id = name if is_id(name) else path.name if is_id(path.name) else "recording-v0"
        storage.update_metadata({"dataset_id": own_id, "minari_version": minari.__version__, **about})
        yield Writer(storage, spaces, path)
        made.rename(path)
    except OSError as error:
        raise RunError(f"can't write {path}: {error}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _nested(space: Any, path: Keys, by_path: dict[Keys, Array], count: int) -> Any:
    if isinstance(space, gym.Dict):
        return {key: _nested(part, (*path, key), by_path, count) for key, part in space.items()}
    if isinstance(space, gym.Tuple):
        return tuple(_nested(part, (*path, i), by_path, count) for i, part in enumerate(space))
    return by_path.get(path, np.zeros(0)).astype(space.dtype).reshape(count, *space.shape)
