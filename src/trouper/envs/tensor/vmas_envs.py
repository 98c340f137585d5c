"""VMAS scenarios, as tensor envs with several agents."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from trouper.envs.faults import refuse_reserved
from trouper.errors import JobError
from trouper.extras import import_extra
from trouper.hints import suggest

vmas = import_extra("vmas", "vmas", "env.source vmas", ("env", "source"))

_OURS = ("seed", "dict_spaces", "terminated_truncated", "wrapper", "grad_enabled")
_DEFAULTS = {"max_steps": 100, "clamp_actions": True}  # Most scenarios never end by themselves.


@contextmanager
def _on_the_global_generators() -> Iterator[None]:
    """VMAS has one set of generators for all of a process's envs. The global ones are each shard's own."""
    shared = vmas.simulator.environment.Environment.vmas_random_state
    shared[:] = torch.get_rng_state(), np.random.get_state(), random.getstate()
    yield
    torch.set_rng_state(shared[0])
    np.random.set_state(shared[1])
    random.setstate(shared[2])


class Vmas:
    def __init__(self, env: Any) -> None:
        self._env, self.num_envs, self.device = env, env.num_envs, env.device
        self.possible_agents = [agent.name for agent in env.agents]
        env.dict_spaces = env.terminated_truncated = True
        self.metadata = {"autoreset_mode": AutoresetMode.DISABLED, "final_obs": True, "own_process": False}
        self.single_observation_space = _space(env.get_observation_space(self.reset(seed=0)[0]))
        self.single_action_space = _space(env.get_action_space())

    def reset(self, seed: int | None = None, options: dict[str, Tensor] | None = None) -> tuple[Any, dict[str, Any]]:
        with _on_the_global_generators():
            if options is None or options["reset_mask"].all():
                return self._env.reset(seed), {}
            for index in options["reset_mask"].nonzero().flatten().tolist():
                self._env.reset_at(index, return_observations=False)
            return self._env.get_from_scenario(True, False, False, False)[0], {}

    def step(self, actions: dict[str, Tensor]) -> Any:
        with _on_the_global_generators():
            return self._env.step(actions)

    def render(self) -> Any:
        return self._env.render(mode="rgb_array")


def _space(space: Any) -> gymnasium.Space[Any]:
    """From the old Gym's."""
    spaces = gymnasium.spaces
    if hasattr(space, "spaces"):
        return spaces.Dict([(key, _space(inner)) for key, inner in space.spaces.items()])
    if hasattr(space, "low"):
        return spaces.Box(space.low.astype(np.float32), space.high.astype(np.float32))
    return spaces.MultiDiscrete(space.nvec) if hasattr(space, "nvec") else spaces.Discrete(space.n)


def maker(name: str) -> Callable[..., Any]:
    known = [*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios]
    if name not in known:
        raise JobError(f"VMAS has no scenario {name!r}{suggest(name, known)}", ("env", "id"))
    return partial(_make, name)


def _make(name: str, num_envs: int, device: str, render_mode: str | None = None, **kwargs: Any) -> Vmas:
    refuse_reserved(kwargs, _OURS)
    with _on_the_global_generators():
        env = vmas.make_env(name, num_envs, device, **_DEFAULTS | kwargs)
    return Vmas(env)
