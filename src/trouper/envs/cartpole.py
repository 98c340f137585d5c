"""Gymnasium's vector CartPole, whose whole state is a few arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trouper.arrays import Array, State
from trouper.envs.batch import Outcome, Rebuild
from trouper.envs.calls import PastCall
from trouper.envs.info_meter import InfoMeter
from trouper.envs.vector import VectorBatch
from trouper.spaces import Spaces

_FIELDS = ("state", "steps", "prev_done")


class CartPoleBatch(VectorBatch):
    """It moves the env's arrays itself, to the same bits in a third of the time, since most of that is overhead."""

    def __init__(self, env: Any, spaces: Spaces, seeds: np.random.Generator, meter: InfoMeter | None) -> None:
        super().__init__(env, spaces, seeds, meter)
        self._poles = env
        self._usual = env.kinematics_integrator == "euler" and not getattr(env, "_sutton_barto_reward", True)
        numbers = env.gravity, env.masspole, env.total_mass, env.length, env.polemass_length, 4 / 3, env.tau
        self._constants = [np.array(number, float) for number in numbers]  # which NumPy would convert at each use
        self._forces = np.array([-env.force_mag, env.force_mag], float)
        self._bounds = np.array([[env.x_threshold], [env.theta_threshold_radians]]).repeat(self.size, 1)
        self._rates = np.empty((4, self.size))

    def step(self, actions: Array) -> Outcome:
        if not self._usual:
            return self._advance(actions, self._meter)
        env, live, (seen,) = self._poles, self.live, self.observations.values()
        self._move(state := env.state, self._forces.take(actions.ravel()))
        env.steps += 1
        if resetting := self.size - np.count_nonzero(live):
            state[:, env.prev_done] = env.np_random.uniform(env.low, env.high, (4, resetting))
            env.steps *= live
        outside = np.abs(state[::2]) > self._bounds
        terminated, truncated = outside[0] | outside[1], env.steps >= env.max_episode_steps
        if resetting:
            terminated &= live
        ended = env.prev_done = terminated | truncated
        seen[...], self.live = state.T, ~ended
        finals = dict.fromkeys(self.observations, seen[ended]) if np.count_nonzero(ended) else None
        return Outcome(live.astype(float), terminated, truncated, finals)

    def snapshot(self) -> State:
        arrays = {field: getattr(self._env, field).copy() for field in _FIELDS}
        return {**arrays, "generator": dict(self._env.np_random.bit_generator.state)}

    def restore(self, snapshot: State, calls: Sequence[PastCall] = ()) -> Rebuild:
        self.reset()
        for field in _FIELDS:
            setattr(self._env, field, np.array(snapshot[field]))
        self._env.np_random.bit_generator.state = snapshot["generator"]
        self._observe(snapshot["state"].T, {})
        self.live = ~snapshot["prev_done"]
        return Rebuild(np.zeros(self.size, bool))

    def _move(self, state: Array, force: Array) -> None:
        """One Euler step of position, speed, angle and spin (Florian, 2007), rounded as Gymnasium's is."""
        gravity, pole, mass, length, lever, four_thirds, seconds = self._constants
        angle, spin, rates = state[2], state[3], self._rates
        cos, sin = np.cos(angle), np.sin(angle)
        push = (force + lever * (spin * spin) * sin) / mass
        rates[3] = turn = (gravity * sin - cos * push) / (length * (four_thirds - pole * (cos * cos) / mass))
        rates[1] = push - lever * turn * cos / mass
        rates[::2] = state[1::2]
        state += seconds * rates
