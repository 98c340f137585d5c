"""Recognising a tensor env, and reading what it declares."""

import inspect
from typing import Any

from gymnasium import Env
from gymnasium.vector import AutoresetMode, VectorEnv

from trouper.envs.batch import unpack_reset
from trouper.envs.forms import attribute
from trouper.envs.vector import autoreset_mode
from trouper.spaces import Mismatch

_NEEDED = ("num_envs", "single_observation_space", "single_action_space", "reset", "step")


def conforming(env: Any, size: int, device: str) -> Any:
    """What a batched factory gave, behind an adapter if it is a simulator's own."""
    if all(hasattr(type(env), name) for name in ("observation_size", "action_size")):
        from trouper.envs.tensor.jax_envs import JaxEnvs

        return JaxEnvs(env, size, device)
    if hasattr(env, "vmas_random_state"):
        from trouper.envs.tensor.vmas_envs import Vmas

        return Vmas(env)
    if any(kind.__module__.startswith("mjlab.envs") for kind in type(env).__mro__):
        from trouper.envs.tensor.mjlab_envs import MjlabEnvs

        return MjlabEnvs(env)
    if lacking := [name for name in _NEEDED if attribute(env, name) is None]:
        raise Mismatch(
            f"a batched factory must return a Gymnasium VectorEnv or a tensor env, and {type(env).__name__} "
            f"has no {lacking[0]}"
        )
    return env


def declared(env: Any, key: str, default: Any = None) -> Any:
    metadata = attribute(env, "metadata") or {}
    # Gymnasium 1.2's vector envs write their mode into the metadata that every env without its own inherits.
    return default if metadata is Env.metadata else metadata.get(key, default)


def reset_mode(env: Any) -> AutoresetMode | None:
    return autoreset_mode(attribute(env, "autoreset_mode") or declared(env, "autoreset_mode"))


def needs_own_process(env: Any) -> bool:
    """Isaac Lab does, and has no way to say so. So does any env of its shape that doesn't say otherwise."""
    return bool(declared(env, "own_process", not isinstance(env, VectorEnv)))


def reset(env: Any, seed: int) -> tuple[Any, dict[str, Any]]:
    """An env that takes no seed is seeded through torch's global generators."""
    parameters = inspect.signature(env.reset).parameters
    takes_seed = "seed" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return unpack_reset(env.reset(seed=seed) if takes_seed else env.reset())
