"""A tensor env behind the NumPy interface, for evaluation and for trying a job."""

from typing import Any

import numpy as np
import torch

from trouper.arrays import Array, on_host
from trouper.devices.base import Device
from trouper.envs import forms
from trouper.envs.batch import EnvBatch, Outcome
from trouper.envs.info_meter import InfoMeter
from trouper.envs.tensor.driver import Moment, TensorEnvs
from trouper.spaces import Spaces


class HostBatch(EnvBatch):
    def __init__(
        self, env: Any, spaces: Spaces, seeds: np.random.Generator, meter: InfoMeter | None, device: Device
    ) -> None:
        self._envs, self._device = TensorEnvs(env, spaces, device), device
        super().__init__(self._envs.size, spaces, seeds, meter)
        self.quirks = self._envs.quirks

    @torch.no_grad()
    def reset(self) -> None:
        with self._device.seeded(seed := self._new_seed()):
            self._observe(self._envs.reset(seed))

    @torch.no_grad()
    def step(self, actions: Array) -> Outcome:
        with self._device.seeded(self._new_seed()):
            step, now, info = self._envs.step(self._now, self._device.restore(actions))
        rewards, terminated, truncated, finals = on_host(step)
        ended = terminated | truncated
        if self._meter:
            self._meter.add_batch(info, self.counted & self.live, ended)
        self._observe(now)
        return Outcome(
            rewards, terminated, truncated, {n: v[ended] for n, v in finals.items()} if ended.any() else None
        )

    @torch.no_grad()
    def forgets_state(self, actions: Array) -> bool:
        """Whether it has a `state_dict` that fails to undo a few steps."""
        if not self._envs.has_state:
            return False
        state, courses = on_host(self._envs.state()), list[list[Array]]()
        for _ in range(2):
            now = self._now
            with self._device.seeded(0):
                for _ in range(3):
                    step, now, _ = self._envs.step(now, self._device.restore(actions))
            courses.append(on_host([*now.observations.values(), *step[:3]]))
            self._envs.env.load_state_dict(self._device.restore(state))
        return not all(np.array_equal(a, b, equal_nan=True) for a, b in zip(*courses, strict=True))

    def close(self) -> None:
        self._envs.close()

    def render(self) -> tuple[Any, dict[str, Any]]:
        env = self._envs.env
        frames = on_host((forms.attribute(env, "render") or tuple)())
        first = frames[0] if isinstance(frames, list | tuple) and frames else frames
        return first[0] if np.ndim(first) == 4 else first, dict(forms.attribute(env, "metadata") or {})

    def _observe(self, now: Moment) -> None:
        self._now, (observations, self.live) = now, on_host(now)
        for name, values in observations.items():
            self.observations[name][...] = values
