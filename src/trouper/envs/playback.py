"""A stand-in for the env of a dataset, where that env can't be had. It only tells a job its spaces."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium

from trouper.arrays import mapped
from trouper.datasets.reading import Dataset


class Playback(gymnasium.Env[Any, Any]):
    """Shows the first episode, whatever the actions."""

    def __init__(self, name: str) -> None:
        dataset = Dataset(name)
        self.observation_space = dataset.storage.observation_space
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
