"""Stepping a tensor env, however it resets, without reading any of its values on the host."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor, nn

from trouper.arrays import State, mapped
from trouper.devices.base import Device
from trouper.devices.tensors import torch_dtype
from trouper.envs import forms
from trouper.envs.batch import unpack_reset, unpack_step
from trouper.envs.quirks import GIVES_MASKS, LATE_MASK
from trouper.envs.tensor import protocol
from trouper.networks.env_actions import EnvActions
from trouper.spaces import MASK_KEY, Leaf, Mismatch, Spaces

Tensors = dict[str, Tensor]

_FINAL_KEYS = ("final_obs", "final_observation")
_ENDLESS = 2**24  # steps, which is more than any time limit that is meant to be reached


class Moment(NamedTuple):
    observations: Tensors  # what the next actions answer
    live: Tensor  # false where the next step only resets the env


class Step(NamedTuple):
    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    finals: Tensors  # a row for every env, which means something only where it ended


class TensorEnvs:
    """It keeps nothing between steps, so that they can be a graph. All that it gives are copies on the device."""

    def __init__(self, env: Any, spaces: Spaces, device: Device) -> None:
        self.env, self.size, self._spaces, self._device = env, int(forms.attribute(env, "num_envs")), spaces, device
        self._mode = protocol.reset_mode(env) or AutoresetMode.SAME_STEP
        self._has_finals: bool | None = protocol.declared(env, "final_obs")
        self._mask_method = forms.mask_method(env) if spaces.has_mask_in_info else None
        self.quirks: dict[str, str] = {}
        self._to_env = EnvActions(spaces.action).to(device.place)
        self._home = torch.device(str(forms.attribute(env, "device") or device.place))
        # Not from inside a wrapper, which may have state of its own.
        self.capturable = bool(getattr(env, "capturable", False)) and self._home.type == device.place.type
        self.has_state = getattr(type(env), "state_dict", nn.Module.state_dict) is not nn.Module.state_dict
        self.has_state &= hasattr(env, "load_state_dict")

    def reset(self, seed: int) -> Moment:
        observations = self._read(*protocol.reset(self.env, seed))
        return Moment(observations, torch.ones(self.size, dtype=torch.bool, device=self._device.place))

    def stagger(self) -> Tensor | None:
        """Gives each env a random age, as rsl_rl does, or they would all time out in the same step for ever after.

        That needs Isaac Lab's two attributes. It gives the envs whose episodes have been cut short by that.
        """
        ages, longest = (forms.attribute(self.env, name) for name in ("episode_length_buf", "max_episode_length"))
        if not isinstance(ages, Tensor) or longest is None or not protocol.declared(self.env, "stagger_episodes", True):
            return None
        limits = torch.as_tensor(longest).to(ages.device)  # one for all envs, or one for each
        drawn = torch.rand(ages.shape, device=ages.device) * limits.masked_fill(limits >= _ENDLESS, 0)
        return self._copy(ages.copy_(drawn.floor()).reshape(self.size) > 0, torch.bool)

    def step(self, now: Moment, actions: Tensor) -> tuple[Step, Moment, Mapping[str, Any]]:
        """Takes the policy's actions. Also gives the env's own info, which its next step may overwrite."""
        given = mapped(lambda values: values.to(self._home), self._to_env.forward(actions))
        raw, rewards, terminated, truncated, info = unpack_step(self.env.step(given))
        rewards = self._per_env("rewards", rewards, torch.float64)
        terminated = self._per_env("terminated", terminated, torch.bool)
        truncated = self._per_env("truncated", truncated, torch.bool)
        finals = observations = self._read(raw, info)
        live = now.live
        if self._mode is AutoresetMode.SAME_STEP:
            finals = self._finals(info, now.observations)
        elif self._mode is AutoresetMode.NEXT_STEP:
            rewards, terminated, truncated = rewards.masked_fill(~live, 0), terminated & live, truncated & live
            live = ~(terminated | truncated)
        else:
            observations = self._reset_some(terminated | truncated, observations)
        return Step(rewards, terminated, truncated, finals), Moment(observations, live), info

    def state(self) -> State:
        """Copies, on their device."""

        def copy(value: Any) -> Any:
            if not (value is None or isinstance(value, Tensor | int | float | str)):
                raise Mismatch(
                    f"state_dict() holds a {type(value).__name__}; use tensors, numbers, text, lists and dicts"
                )
            return value.clone() if isinstance(value, Tensor) else value

        return mapped(copy, dict(self.env.state_dict()))

    def close(self) -> None:
        forms.close(self.env)

    def _finals(self, info: Mapping[str, Any], before: Tensors) -> Tensors:
        """Where the env has lost them, a time-out bootstraps from the last observation that was acted on."""
        given = next((info[key] for key in _FINAL_KEYS if key in info), None)
        if given is None and self._has_finals:
            raise Mismatch("its metadata declares final_obs, but step() gave no info['final_obs']")
        if given is None or self._has_finals is False:
            return before
        leaves = self._spaces.leaves
        try:
            return {leaf.name: before[leaf.name] if leaf.in_info else self._leaf(leaf, given, {}) for leaf in leaves}
        except Mismatch as error:
            raise Mismatch(f"info['final_obs'] needs a row for every env: its {error}") from None

    def _reset_some(self, ended: Tensor, observations: Tensors) -> Tensors:
        if not (self.capturable or ended.any()):
            return observations
        fresh = self._read(*unpack_reset(self.env.reset(options={"reset_mask": ended.to(self._home, copy=True)})))
        return {n: torch.where(ended.view(-1, *[1] * (v.dim() - 1)), fresh[n], v) for n, v in observations.items()}

    def _read(self, observations: Any, info: Mapping[str, Any]) -> Tensors:
        if MASK_KEY not in info and self._mask_method:
            info = {MASK_KEY: self._mask_method()}
        if MASK_KEY in info and self._spaces.action.sizes:
            self.quirks[GIVES_MASKS] = LATE_MASK
        return {leaf.name: self._leaf(leaf, observations, info) for leaf in self._spaces.leaves}

    def _leaf(self, leaf: Leaf, observations: Any, info: Mapping[str, Any]) -> Tensor:
        if leaf.in_info and MASK_KEY not in info:
            return torch.ones(self.size, *leaf.shape, dtype=torch.bool, device=self._device.place)
        value, shape = leaf.find(observations, info), (self.size, *leaf.shape)
        if leaf.pieces and isinstance(value, Mapping | tuple):
            pieces: list[Tensor] = []
            mapped(lambda piece: pieces.append(piece.reshape(self.size, -1)), leaf.pieces_of(value))
            value = torch.cat(pieces, 1)
        if not isinstance(value, Tensor):
            raise Mismatch(f"{leaf.label} must be a torch tensor of shape {shape}, but is {value!r:.60}")
        if value.shape != shape and not ((leaf.size == 1 or leaf.kind == "mask") and value.numel() == np.prod(shape)):
            raise Mismatch(f"{leaf.label} has shape {tuple(value.shape)}, but its space declares {shape}")
        dtype = torch_dtype(leaf.numpy_dtype)
        if value.is_floating_point() and not dtype.is_floating_point and leaf.kind != "mask":
            raise Mismatch(
                f"{leaf.label} is {value.dtype}, but its space declares {leaf.dtype}; correct the space's dtype or "
                "the value"
            )
        return self._copy(value.reshape(shape), dtype)

    def _per_env(self, name: str, values: Any, dtype: torch.dtype) -> Tensor:
        if not isinstance(values, Tensor) or values.numel() != self.size:
            found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
            raise Mismatch(f"step() must give {name} as a tensor of shape ({self.size},), not {found}")
        return self._copy(values.reshape(self.size), dtype)

    def _copy(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        return values.detach().to(self._device.place, dtype, copy=True, memory_format=torch.contiguous_format)
