"""Loading a MuJoCo Playground env as its own training script would have it."""

import importlib
import io
import math
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import numpy as np

_FEWEST_ENVS = 256  # that the contacts have room for, since a few envs may all have more than the mean at once
_SUITES = {"dm_control_suite": "dm_control_suite_params", "locomotion": "locomotion_params"}


def load(name: str, num_envs: int, device: str, kwargs: dict[str, Any]) -> tuple[Any, Callable[..., Any] | None]:
    """Gives the env, and the function that draws a model for each of its copies, if the task has one."""
    registry, kwargs = importlib.import_module("mujoco_playground").registry, dict(kwargs)
    with redirect_stdout(io.StringIO()):  # It prints a line for a task that has none.
        randomize = registry.get_domain_randomizer(name) if kwargs.pop("domain_randomization", True) else None
    on_cpu = {"impl": "jax"} if device == "cpu" and "impl" in registry.get_default_config(name) else {}  # not Warp
    env = registry.load(name, config_overrides=on_cpu | kwargs)
    if env._config.get("impl") == "warp":
        _widen_bit_masks(env)
        scale = max(num_envs, _FEWEST_ENVS) / _usual_envs(name)
        # These limits are for all the envs together, and Warp drops the contacts beyond them.
        for key in {"naconmax", "naccdmax"} - kwargs.keys():
            if limit := env._config.get(key):
                env._config[key] = math.ceil(limit * scale)
    return env, randomize


def _usual_envs(name: str) -> int:
    """Gives the number that the task's limits were chosen for."""
    playground = importlib.import_module("mujoco_playground")
    module = next((own for suite, own in _SUITES.items() if name in getattr(playground, suite).ALL_ENVS), None)
    settings = importlib.import_module(f"mujoco_playground.config.{module or 'manipulation_params'}")
    return int(settings.brax_ppo_config(name).num_envs)


def _widen_bit_masks(env: Any) -> None:
    """MJX 4.2 gives JAX its sensors' masks as Python's numbers, which must fit 32 bits. NumPy's need not."""
    fields = vars(env.mjx_model._impl).items()
    wide = {name: np.int64(value) for name, value in fields if type(value) is int and value >= 2**31}
    env._mjx_model = env.mjx_model.replace(_impl=env.mjx_model._impl.replace(**wide))
