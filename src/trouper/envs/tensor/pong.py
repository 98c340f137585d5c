"""Pong for two, batched in torch. Each player sees the table from its own end, as if it were the left one."""

from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor

from trouper.arrays import on_host

# The table reaches 1 from its middle each way, and speeds are per step.
PADDLE_REACH, PADDLE_SPEED = 0.2, 0.08
_FIRST_SPEED, _SPEED_UP, _TOP_SPEED, _STEEPEST = 0.08, 1.08, 0.2, 1.5
SIDE = 32  # of the pixel observation
_X, _Y, _SPEED_X, _SPEED_Y, _LEFT, _RIGHT, _LEFT_POINTS, _RIGHT_POINTS, _AGE = range(9)


class Pong:
    """Each hit speeds the ball up, and the further from the paddle's middle, the steeper it leaves.

    A point earns 1 and costs the other 1. Actions are 0 for down, 1 to stay and 2 for up.
    """

    possible_agents = ("left", "right")
    metadata: ClassVar[dict[str, Any]] = {
        "autoreset_mode": AutoresetMode.DISABLED,
        "own_process": False,
        "render_fps": 30,
    }

    def __init__(
        self,
        num_envs: int,
        device: str = "cpu",
        pixels: bool = False,
        points: int = 5,
        max_steps: int = 2000,
        render_mode: str | None = None,
    ) -> None:
        self.num_envs, self.device, self._pixels, self._points, self._max_steps = (
            num_envs,
            device,
            pixels,
            points,
            max_steps,
        )
        seen = spaces.Box(0, 255, (2, SIDE, SIDE), np.uint8) if pixels else spaces.Box(-2, 2, (6,))
        self.single_observation_space = spaces.Dict(dict.fromkeys(self.possible_agents, seen))
        self.single_action_space = spaces.Dict(dict.fromkeys(self.possible_agents, spaces.Discrete(3)))
        self.state = torch.zeros(9, num_envs, device=device)

    def reset(self, seed: int | None = None, options: dict[str, Tensor] | None = None) -> tuple[Any, dict[str, Any]]:
        envs = options["reset_mask"] if options else torch.ones_like(self.state[0], dtype=torch.bool)
        self.state.masked_fill_(envs, 0)
        self._serve(envs)
        return self._observe(), {}

    def step(self, actions: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor], Tensor, Tensor, dict[str, Any]]:
        state, (x, y, speed_x, speed_y) = self.state, self.state[:4]
        moves = torch.stack([actions[name] for name in self.possible_agents]) - 1
        state[_LEFT : _RIGHT + 1].add_(moves, alpha=PADDLE_SPEED).clamp_(-1, 1)
        x += speed_x
        y += speed_y
        speed_y.copy_(torch.where(y.abs() > 1, -speed_y, speed_y))
        y.copy_(2 * y.clamp(-1, 1) - y)
        offsets = (y - torch.where(x < 0, state[_LEFT], state[_RIGHT])) / PADDLE_REACH
        arrived = x.abs() >= 1
        hit, missed = arrived & (offsets.abs() <= 1), arrived & (offsets.abs() > 1)
        speed_x.copy_(torch.where(hit, (-_SPEED_UP * speed_x).clamp(-_TOP_SPEED, _TOP_SPEED), speed_x))
        speed_y.copy_(torch.where(hit, _STEEPEST * offsets * speed_x.abs(), speed_y))
        rewards = x.sign() * missed  # the left's
        x.clamp_(-1, 1)
        state[_LEFT_POINTS] += rewards > 0
        state[_RIGHT_POINTS] += rewards < 0
        self._serve(missed)
        terminated = state[_LEFT_POINTS : _RIGHT_POINTS + 1].amax(0) >= self._points
        truncated = state[_AGE].add_(1) >= self._max_steps
        return self._observe(), {"left": rewards, "right": -rewards}, terminated, truncated, {}

    def state_dict(self) -> dict[str, Tensor]:
        return {"state": self.state}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.state.copy_(state["state"])

    def render(self) -> Any:
        x, y, _, _, left, right, *points, _ = self.state[:, :1]
        frame = on_host(_draw(x, y, left, right, 256, 6))[0, ::-1, :, None].repeat(3, 2)
        for start, stride, count in zip((100, 150), (-10, 10), points, strict=True):
            for point in range(int(count)):
                frame[6:14, (first := max(0, start + stride * point)) : first + 6] = (255, 200, 0)
        return frame

    def _serve(self, envs: Tensor) -> None:
        way, height, slope = torch.empty_like(self.state[:3]).uniform_(-1, 1)
        served = torch.stack(
            [torch.zeros_like(way), height / 2, (2 * (way > 0) - 1) * _FIRST_SPEED, slope * _FIRST_SPEED / 2]
        )
        self.state[:4] = torch.where(envs, served, self.state[:4])

    def _observe(self) -> dict[str, Tensor]:
        x, y, speed_x, speed_y, left, right = self.state[:6]
        views = (x, y, speed_x, speed_y, left, right), (-x, y, -speed_x, speed_y, right, left)
        return {name: self._see(*view) for name, view in zip(self.possible_agents, views, strict=True)}

    def _see(self, x: Tensor, y: Tensor, speed_x: Tensor, speed_y: Tensor, own: Tensor, other: Tensor) -> Tensor:
        """In pixels, the first channel has the ball where it would have been a step ago."""
        if not self._pixels:
            return torch.stack([x, y, speed_x / _TOP_SPEED, speed_y / _TOP_SPEED, own, other], 1)
        return torch.stack([_draw(x - speed_x, y - speed_y, own, other, SIDE, 1), _draw(x, y, own, other, SIDE, 1)], 1)


def _draw(x: Tensor, y: Tensor, left: Tensor, right: Tensor, side: int, size: int) -> Tensor:
    """[B, side, side], with the lowest row first. Paddles are grey, and the ball is white and `size` pixels wide."""
    pixels = torch.arange(side, device=x.device)
    heights = (pixels + 0.5) * (2 / side) - 1
    screen = x.new_zeros(len(x), side, side, dtype=torch.uint8)
    for paddle, columns in ((left, slice(size)), (right, slice(-size, None))):
        screen[:, :, columns] = 128 * ((heights - paddle[:, None]).abs() <= PADDLE_REACH)[:, :, None]
    offsets = [pixels - ((place[:, None].clamp(-1, 1) + 1) / 2 * (side - size)).round() for place in (y, x)]
    rows, columns_in = ((offset >= 0) & (offset < size) for offset in offsets)
    return screen.masked_fill_(rows[:, :, None] & columns_in[:, None], 255)


def track(obs: Any) -> int:
    """The scripted opponent, which keeps its paddle level with the ball."""
    if obs.ndim == 1:
        gap = obs[1] - obs[4]
    else:
        gap = (obs[1].max(1).argmax() - np.flatnonzero(obs[1, :, 0] | obs[0, :, 0]).mean()) * 2 / SIDE
    return 1 + int(gap > PADDLE_SPEED / 2) - int(gap < -PADDLE_SPEED / 2)
