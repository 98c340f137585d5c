"""A stand-in for the env of a dataset, where that env can't be had. It only tells a job its spaces."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
from gymnasium import spaces

from trouper.arrays import mapped
from trouper.datasets.reading import Dataset

log = logging.getLogger(__name__)


class Playback(gymnasium.Env[Any, Any]):
    """Shows the first episode, whatever the actions."""

    def __init__(self, name: str) -> None:
        dataset = Dataset(name)
        self.observation_space = _without_text(dataset.storage.observation_space)
        self.action_space = dataset.storage.action_space
        self._episode, self._time = dataset.raw(next(i for i, steps in enumerate(dataset.lengths) if steps)), 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._time = 0
        return self._observe()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._time += 1
        observation, info = self._observe()
        return observation, 0.0, False, self._time == len(self._episode["rewards"]), info

    def _observe(self) -> tuple[Any, dict[str, Any]]:
        masks = {key: value for key, value in (self._episode["infos"] or {}).items() if key == "action_mask"}
        now: tuple[Any, dict[str, Any]] = mapped(
            lambda values: values if isinstance(values, str) else values[self._time],
            (self._episode["observations"], masks),
        )
        return now


def maker(name: str) -> Callable[[], Playback]:
    return partial(Playback, name)


def _without_text(space: Any) -> Any:
    if not isinstance(space, spaces.Dict):
        return space
    if texts := [key for key, part in space.items() if isinstance(part, spaces.Text)]:
        log.warning(f"the policy won't see the dataset's text: {', '.join(texts)}")
    return spaces.Dict([(key, _without_text(part)) for key, part in space.items() if key not in texts])
