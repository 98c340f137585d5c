"""Brax's and MuJoCo Playground's envs. Arrays cross between JAX and torch by DLPack, without a copy."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from trouper.arrays import on_host
from trouper.envs.tensor import playground
from trouper.errors import JobError
from trouper.extras import import_extra
from trouper.hints import suggest
from trouper.spaces import Mismatch

_KEY = ("env", "source")
_EPISODE_LENGTH = 1000


def _import(module: str) -> ModuleType:
    return import_extra(module, "brax", "env.source brax", _KEY)


jax: Any = _import("jax")


class _Carry(NamedTuple):
    state: Any
    ages: Any
    key: Any


class _Program:
    """An env's compiled functions. Shards of one process share them, since compiling takes many seconds.

    A single env is batched and reset here, which keeps its final observations and gives every episode a new start.
    One that is batched already has lost them, and reports time-outs in `info["truncation"]`.
    """

    def __init__(
        self,
        env: Any,
        length: int | None = None,
        repeat: int | None = None,
        randomize: Callable[..., Any] | None = None,
    ) -> None:
        self._randomize, self._model_axes = randomize, None
        config = getattr(env, "_config", {})
        self.env, self.wrapped = env, "AutoReset" in " ".join(type(each).__name__ for each in _layers(env))
        self._length = length or getattr(env, "episode_length", None) or config.get("episode_length", _EPISODE_LENGTH)
        self._repeat = repeat or config.get("action_repeat", 1)
        self.reset, self.step = jax.jit(self._reset, static_argnums=1), jax.jit(self._step)

    def models(self, key: Any, size: int) -> Any:
        """Gives a physical model for each env, if the task has domain randomisation."""
        if not self._randomize:
            return None
        models, self._model_axes = self._randomize(self.env.mjx_model, jax.random.split(key, size))
        return models

    def _reset(self, key: Any, size: int, models: Any) -> _Carry:
        key, own = jax.random.split(key)
        keys = own if getattr(self.env, "batch_size", None) else jax.random.split(own, size)
        state = self._batched(self.env.reset, models, keys)
        # Without weak types, so that a state that has been saved and loaded runs the same program.
        state = jax.tree.map(lambda x: jax.lax.convert_element_type(x, jax.numpy.result_type(x)), state)
        return _Carry(state, jax.numpy.zeros(size, "int32"), key)

    def _step(self, carry: _Carry, actions: Any, models: Any) -> tuple[_Carry, tuple[Any, ...]]:
        def advance(state: Any, _: None) -> tuple[Any, Any]:
            after = self._batched(self.env.step, models, state, actions)
            return jax.tree.map(lambda new, old: new.astype(old.dtype), after, state), after.reward

        state, rewards = jax.lax.scan(advance, carry.state, None, 1 if self.wrapped else self._repeat)
        done, ages = state.done > 0, carry.ages + self._repeat
        timed_out = state.info.get("truncation", jax.numpy.zeros(len(done))) > 0
        terminated, truncated = done & ~timed_out, timed_out if self.wrapped else timed_out | (ages >= self._length)
        outcome = rewards.sum(0), terminated, truncated, state.obs, state.metrics
        if self.wrapped:
            return carry._replace(state=state), outcome
        ended = terminated | truncated

        def restart() -> _Carry:
            def choose(new: Any, old: Any) -> Any:
                by_env = old.shape[:1] == ended.shape  # Warp keeps some arrays for all envs together.
                return jax.numpy.where(ended.reshape(-1, *[1] * (old.ndim - 1)), new, old) if by_env else old

            fresh = self._reset(carry.key, len(ended), models)
            return _Carry(jax.tree.map(choose, fresh.state, state), choose(fresh.ages, ages), fresh.key)

        return jax.lax.cond(ended.any(), restart, lambda: _Carry(state, ages, carry.key)), outcome

    def _batched(self, function: Callable[..., Any], models: Any, *arguments: Any) -> Any:
        def with_model(model: Any, *own: Any) -> Any:
            usual, self.env._mjx_model = self.env._mjx_model, model
            try:
                return function(*own)
            finally:
                self.env._mjx_model = usual

        # A GPU's default is TF32, whose three digits are too few for physics.
        with jax.default_matmul_precision(jax.config.jax_default_matmul_precision or "highest"):
            if models is not None:
                return jax.vmap(with_model, (self._model_axes, *[0] * len(arguments)))(models, *arguments)
            is_batched = any("Vmap" in type(each).__name__ for each in _layers(self.env))
            return (function if is_batched else jax.vmap(function))(*arguments)


def _layers(env: Any) -> list[Any]:
    return [env, *(_layers(inner) if (inner := vars(env).get("env")) is not None else ())]


class JaxEnvs:
    def __init__(self, env: Any, num_envs: int, device: str) -> None:
        self._program = program = env if isinstance(env, _Program) else _Program(env)
        if (built := getattr(program.env, "batch_size", None)) not in (None, num_envs):
            raise Mismatch(f"its factory was asked for {num_envs} envs and built {built}")
        self.num_envs, self.device = num_envs, torch.device(device)
        try:
            self._place = jax.devices("cpu" if self.device.type == "cpu" else "gpu")[0]
        except RuntimeError:
            raise Mismatch(
                'JAX has no GPU here; run pip install "jax[cuda13]", or give the shard device: cpu'
            ) from None
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, "final_obs": not program.wrapped}
        self.metadata["own_process"] = False
        self.single_action_space = gymnasium.spaces.Box(-1, 1, (program.env.action_size,))
        self.single_observation_space = _space(self.reset(0)[0])

    def reset(self, seed: int) -> tuple[Any, dict[str, Any]]:
        key = jax.device_put(jax.random.PRNGKey(seed), self._place)
        self._models = self._program.models(jax.random.fold_in(key, 1), self.num_envs)
        self._carry = self._program.reset(key, self.num_envs, self._models)
        return _to_torch(self._carry.state.obs), {}

    def step(self, actions: Tensor) -> tuple[Any, Tensor, Tensor, Tensor, dict[str, Any]]:
        given = jax.dlpack.from_dlpack(actions.contiguous())
        self._carry, outcome = self._program.step(self._carry, given, self._models)
        rewards, terminated, truncated, finals, metrics = _to_torch(outcome)
        return _to_torch(self._carry.state.obs), rewards, terminated, truncated, {**metrics, "final_obs": finals}

    def state_dict(self) -> dict[str, Any]:
        return {"leaves": _to_torch(jax.tree.leaves(self._carry))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        leaves = jax.device_put(on_host(state["leaves"]), self._place)
        self._carry = jax.tree.unflatten(jax.tree.structure(self._carry), leaves)


def _to_torch(nest: Any) -> Any:
    return jax.tree.map(from_dlpack, nest)


def _space(observations: Any) -> gymnasium.Space[Any]:
    if isinstance(observations, Tensor):
        return gymnasium.spaces.Box(-np.inf, np.inf, tuple(observations.shape[1:]))
    return gymnasium.spaces.Dict({key: _space(inner) for key, inner in observations.items()})


def maker(name: str) -> Callable[..., Any]:
    """Brax's ids are in lower case, and Playground's are not."""
    known = list(_import("brax.envs")._envs)
    if name not in known and find_spec("mujoco_playground"):
        known += _import("mujoco_playground").registry.ALL_ENVS
    if name not in known:
        raise JobError(f"Brax and MuJoCo Playground have no env {name!r}{suggest(name, known)}", ("env", "id"))
    return partial(_make, name)


_programs: dict[str, _Program] = {}


def _make(name: str, num_envs: int, device: str, render_mode: str | None = None, **kwargs: Any) -> JaxEnvs:
    is_braxs = name in _import("brax.envs")._envs
    if (key := repr((name, device, kwargs, is_braxs or num_envs))) not in _programs:
        length, repeat = kwargs.pop("episode_length", None), kwargs.pop("action_repeat", None)
        with jax.default_device(jax.devices("cpu")[0] if device == "cpu" else None):
            env, randomize = (
                (_load_brax(name, kwargs), None) if is_braxs else playground.load(name, num_envs, device, kwargs)
            )
        _programs[key] = _Program(env, length, repeat, randomize)
    return JaxEnvs(_programs[key], num_envs, device)


def _load_brax(name: str, kwargs: dict[str, Any]) -> Any:
    _mend_brax()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Brax System")  # its notice that Playground has succeeded it
        return _import("brax.envs").get_environment(name, **kwargs)


@cache
def _mend_brax() -> None:
    """Brax 0.14 checks that a model's `geom_solmix` is uniform, and MuJoCo 4 has no such parameter."""
    if not hasattr(model := _import("mujoco").MjModel, "geom_solmix"):
        model.geom_solmix = np.ones(1)
