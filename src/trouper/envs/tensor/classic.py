"""Gymnasium's CartPole and Pendulum, batched in torch. Their states are float64, as Gymnasium's are."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import gymnasium
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from trouper.arrays import on_host
from trouper.envs.tensor.pong import Pong
from trouper.errors import JobError
from trouper.hints import suggest


class _Classic(ABC):
    """It takes the kwargs of its namesake, which also lends it its spaces, constants and pictures."""

    id: ClassVar[str]
    start_reach: ClassVar[tuple[float, ...]]  # Each part of a first state is uniform within this of 0.
    capturable = True

    def __init__(self, num_envs: int, device: str = "cpu", **kwargs: Any) -> None:
        original = gymnasium.make(self.id, **kwargs)
        self._single: Any = original.unwrapped
        self._limit = (original.spec and original.spec.max_episode_steps) or 2**62
        self.single_observation_space, self.single_action_space = original.observation_space, original.action_space
        self.metadata = {**original.metadata, "autoreset_mode": AutoresetMode.SAME_STEP, "final_obs": True}
        self.metadata["own_process"] = False
        self.num_envs, self.device = num_envs, torch.device(device)
        self._reach = torch.tensor(self.start_reach, dtype=torch.float64).to(self.device)[:, None]
        self.state = self._reach.new_zeros(len(self._reach), num_envs)
        self.ages = self._reach.new_zeros(num_envs, dtype=torch.int64)

    def reset(self, seed: int | None = None) -> tuple[Tensor, dict[str, Any]]:
        """It draws from torch's global generator, which its shard seeds."""
        self.state.copy_(self._starts())
        self.ages.zero_()
        return self._observe(self.state), {}

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Any]]:
        reached, rewards, terminated = self._advance(actions)
        truncated = self.ages.add_(1) >= self._limit
        ended = terminated | truncated
        torch.where(ended, self._starts(), reached, out=self.state)
        self.ages.masked_fill_(ended, 0)
        return self._observe(self.state), rewards, terminated, truncated, {"final_obs": self._observe(reached)}

    def state_dict(self) -> dict[str, Tensor]:
        return {"state": self.state, "ages": self.ages}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.state.copy_(state["state"])
        self.ages.copy_(state["ages"])

    def render(self) -> Any:
        self._single.state, self._single.last_u = on_host(self.state[:, 0]), None
        return self._single.render()

    def close(self) -> None:
        self._single.close()

    @abstractmethod
    def _advance(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The next state, the rewards, and where that state is terminal."""

    def _observe(self, state: Tensor) -> Tensor:
        return state.T

    def _starts(self) -> Tensor:
        return torch.empty_like(self.state, dtype=torch.float32).uniform_(-1, 1) * self._reach


class CartPole(_Classic):
    id, start_reach = "CartPole-v1", (0.05,) * 4

    def _advance(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        c, (_, speed, angle, spin) = self._single, self.state.unbind()
        sine, cosine, pole_share = angle.sin(), angle.cos(), c.polemass_length / c.total_mass
        push = (actions.double() - 0.5).mul_(2 * c.force_mag / c.total_mass)
        push.addcmul_(spin.square(), sine, value=pole_share)
        inertia = cosine.square().mul_(-c.length * c.masspole / c.total_mass).add_(c.length * 4 / 3)
        spin_change = sine.mul_(c.gravity).addcmul_(cosine, push, value=-1).div_(inertia)
        speed_change = push.addcmul_(spin_change, cosine, value=-pole_share)
        reached = self.state.add(torch.stack([speed, speed_change, spin, spin_change]), alpha=c.tau)
        terminated = (reached[0].abs() > c.x_threshold) | (reached[2].abs() > c.theta_threshold_radians)
        return reached, -terminated.double() if c._sutton_barto_reward else torch.ones_like(speed), terminated


class Pendulum(_Classic):
    id, start_reach = "Pendulum-v1", (math.pi, 1.0)

    def _advance(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        c, (angle, spin) = self._single, self.state.unbind()
        torque = actions[:, 0].clamp(-c.max_torque, c.max_torque)  # whose terms stay float32, as in Gymnasium
        from_top = (angle + math.pi).remainder_(2 * math.pi).sub_(math.pi)
        costs = from_top.square_().addcmul_(spin, spin, value=0.1).add_(0.001 * torque.square())
        spin_change = angle.sin().mul_(1.5 * c.g / c.l).add_(3 / (c.m * c.l**2) * torque)
        spin = spin.add(spin_change, alpha=c.dt).clamp_(-c.max_speed, c.max_speed)
        return torch.stack([angle.add(spin, alpha=c.dt), spin]), -costs, torch.zeros_like(spin, dtype=torch.bool)

    def _observe(self, state: Tensor) -> Tensor:
        return torch.stack([state[0].cos(), state[0].sin(), state[1]], 1)


def maker(name: str) -> Callable[..., Any]:
    known: dict[str, Callable[..., Any]] = {CartPole.id: CartPole, Pendulum.id: Pendulum, "Pong-v0": Pong}
    if name not in known:
        hint = suggest(name, known) or "."
        raise JobError(f"no tensor env is built in as {name!r}{hint} There are: {', '.join(known)}", ("env", "id"))
    return known[name]
