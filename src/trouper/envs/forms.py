"""Which protocol an env follows, and reading what it declares through any wrappers."""

import enum
import sys
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from trouper.arrays import as_array

_MASK_METHOD = "action_masks"  # as sb3-contrib names it


class Form(enum.Enum):
    SINGLE = enum.auto()  # Gymnasium's Env
    VECTOR = enum.auto()  # Gymnasium's VectorEnv
    PARALLEL = enum.auto()  # PettingZoo's ParallelEnv
    TURNS = enum.auto()  # PettingZoo's AECEnv
    OTHER = enum.auto()  # a tensor env, or an OpenSpiel game


class Adapter:
    """An object of Trouper's that follows a protocol without deriving from its class."""

    @property
    def form(self) -> Form:
        raise NotImplementedError


def form_of(env: Any) -> Form:
    if isinstance(env, Adapter):
        return env.form
    if isinstance(env, gymnasium.Env | VectorEnv):
        return Form.VECTOR if isinstance(env, VectorEnv) else Form.SINGLE
    if (zoo := sys.modules.get("pettingzoo")) and isinstance(env, zoo.AECEnv | zoo.ParallelEnv):
        return Form.TURNS if isinstance(env, zoo.AECEnv) else Form.PARALLEL
    return Form.OTHER


def is_zoo_env(env: Any) -> bool:
    return form_of(env) in (Form.PARALLEL, Form.TURNS)


def layers(env: Any) -> Iterator[Any]:
    """An env and each one inside it, from the outside in."""
    for _ in range(100):
        yield env
        inside = getattr(env, "__dict__", {})  # PettingZoo's wrappers would pass `getattr` on.
        if (env := inside.get("env", inside.get("aec_env"))) is None:
            return


def attribute(env: Any, name: str) -> Any:
    """Looks inside wrappers too, since Gymnasium's pass on only a few attributes. None if there is none."""
    for _ in range(100):
        if (value := getattr(env, name, None)) is not None or (env := getattr(env, "env", None)) is None:
            return value
    return None


def mask_method(env: Any) -> Callable[[], Any] | None:
    """What gives the legal actions, where the env or a wrapper has `action_masks`, or a vector env's envs do."""
    if (found := attribute(env, _MASK_METHOD)) is not None:
        return found if callable(found) else lambda: attribute(env, _MASK_METHOD)
    inner = env.unwrapped if isinstance(env, VectorEnv) else None
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) and all(inner.call("has_wrapper_attr", _MASK_METHOD)):
        return lambda: as_array(inner.call(_MASK_METHOD))
    return None


def close(env: Any) -> None:
    if method := attribute(env, "close"):
        method()
