"""mjlab's envs, which have Isaac Lab's shape but spaces of their own."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from trouper.arrays import mapped
from trouper.errors import JobError
from trouper.hints import suggest
from trouper.spaces import Mismatch


class MjlabEnvs:
    """It resets the envs itself, since mjlab's own resets would lose their final observations."""

    def __init__(self, env: Any) -> None:
        self.env, self.num_envs, self.device = env, env.num_envs, env.device
        self.metadata = {**env.metadata, "final_obs": True, "own_process": False}
        self.single_observation_space = _space(env.single_observation_space)
        self.single_action_space = _space(env.single_action_space)
        env.cfg.auto_reset = False

    def reset(self, seed: int) -> tuple[Any, dict[str, Any]]:
        with redirect_stdout(sys.stderr):
            return self.env.reset(seed=seed)[0], {}

    def step(self, actions: Tensor) -> tuple[Any, Tensor, Tensor, Tensor, dict[str, Any]]:
        *results, extras = self.env.step(actions)
        observations, rewards, terminated, truncated = mapped(torch.clone, results)  # A reset overwrites them.
        info = {**extras, "final_obs": observations}
        if len(ended := (terminated | truncated).nonzero()[:, 0]):
            observations, extras = self.env.reset(env_ids=ended)
            info["log"] = info.get("log", {}) | extras["log"]
        return observations, rewards, terminated, truncated, info


def _space(space: Any) -> gymnasium.Space[Any]:
    if hasattr(space, "spaces"):
        return gymnasium.spaces.Dict({key: _space(inner) for key, inner in space.spaces.items()})
    low, high = (np.broadcast_to(np.float32(bound), space.shape) for bound in (space.low, space.high))
    return gymnasium.spaces.Box(low, high, tuple(space.shape))


def maker(name: str) -> Callable[..., Any]:
    try:
        from mjlab.tasks import registry
    except ImportError as error:
        raise JobError(f"env.source mjlab needs mjlab ({error}); run pip install mjlab", ("env", "source")) from None
    if name not in (known := registry.list_tasks()):
        raise JobError(f"mjlab has no task {name!r}{suggest(name, known)}", ("env", "id"))
    return partial(_make, registry.load_env_cfg, name)


def _make(load_config: Callable[[str], Any], name: str, num_envs: int, device: str, **kwargs: Any) -> MjlabEnvs:
    """The `kwargs` are set on the task's config, as in `{"episode_length_s": 5, "sim.nconmax": 64}`."""
    from mjlab.envs import ManagerBasedRlEnv

    config = load_config(name)
    config.scene.num_envs = num_envs
    for key, value in kwargs.items():
        *path, last = key.split(".")
        try:
            owner = config
            for part in path:
                owner = _fields(owner)[part]
            is_known = last in _fields(owner)
        except (KeyError, TypeError):
            is_known = False
        if not is_known:
            raise Mismatch(f"its config has no {key!r}; correct env.kwargs")
        _fields(owner)[last] = value
    with redirect_stdout(sys.stderr):  # It prints a table for each of its managers.
        return MjlabEnvs(ManagerBasedRlEnv(config, device))


def _fields(part: Any) -> dict[str, Any]:
    return part if isinstance(part, dict) else vars(part)
