"""Finding the user's env, and building one copy of it in this process."""

import copy
import importlib
import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from trouper.devices.opening import open_device
from trouper.devices.settings import DeviceSettings
from trouper.envs import forms
from trouper.envs.atari import Games as AtariGames
from trouper.envs.atari import is_atari
from trouper.envs.games.tuples import TupleAgents
from trouper.envs.pools import Pool, pool_options
from trouper.envs.process_state import ProcessState
from trouper.envs.refusals import refuse_other_protocols
from trouper.envs.registry import find_registration
from trouper.envs.settings import SOURCES, TENSOR_SOURCES, EnvSettings
from trouper.envs.tensor import protocol
from trouper.envs.vector import keep_endings
from trouper.errors import JobError
from trouper.secrecy import Secrets
from trouper.spaces import Mismatch
from trouper.user_code import UserCode
from trouper.variables import named_in

Maker = EnvSpec | Callable[..., Any]
E = TypeVar("E")

_INDEX = "env_index"
_STOCK_ENTRY_POINTS = ("gymnasium.envs.", "ale_py.")


@dataclass(frozen=True)
class BuiltEnv:
    """The factory of an env that its owner has built, for one evaluation. Nothing else may step it."""

    env: Any

    def __call__(self) -> Any:
        return self.env


class EnvBuilder:
    """It can be sent to a worker, which then searches the folders that the runner searched."""

    def __init__(self, settings: EnvSettings, code: UserCode) -> None:
        self.settings, self.code, self.device = settings, code, DeviceSettings()
        self.process_state = ProcessState()
        self.filmed = False
        self.has_tuple_agents = False  # which the probe finds out
        self._maker: Maker | None = None
        self._shipped: bytes | None = None
        self._first_folder = ""  # the working folder once the env's module has loaded

    def __getstate__(self) -> dict[str, Any]:
        # A worker can't find by its id what the user's own script registered.
        settings = self.settings
        by_value = settings.id and settings.module in ("", "__main__") and settings.source not in SOURCES
        shipped = cloudpickle.dumps(self.maker) if by_value else None
        return {**vars(self), "_maker": None, "_shipped": shipped}

    @property
    def maker(self) -> Maker:
        """The env's registration or factory. The first use imports the user's module."""
        if self._maker is None:
            if self.batched:  # Or JAX would take three quarters of a GPU that it shares.
                os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
            with self.process_state.active(), self.code.importing(self.settings.module):
                self._maker = cloudpickle.loads(self._shipped) if self._shipped else self._find()
                self._first_folder = os.getcwd()
        return self._maker

    @property
    def creator(self) -> Callable[..., Any]:
        """The class or function that builds the env."""
        if not isinstance(maker := self.maker, EnvSpec):
            return maker
        entry = maker.entry_point or maker.vector_entry_point
        with self.process_state.active(), self.code.importing(self.settings.module):
            creator: Any = load_env_creator(entry) if isinstance(entry, str) else entry
        return creator  # type: ignore[no-any-return]

    @property
    def versioned_id(self) -> str | None:
        """The job's id, with the version that a bare name stands for today."""
        if not isinstance(self.maker, EnvSpec):
            return self.settings.id
        return f"{self.settings.module}:{self.maker.id}".removeprefix(":")

    @property
    def batched(self) -> bool:
        return self.settings.batched or self.settings.source in ("envpool", *TENSOR_SOURCES)

    @property
    def is_stock(self) -> bool:
        """Whether it is a supported library's own env, as it comes. Those repeat, and keep nothing between episodes."""
        settings, maker = self.settings, self.maker
        if settings.module or settings.factory or settings.wrappers:
            return False
        if not isinstance(maker, EnvSpec):
            return True
        entry = maker.entry_point or maker.vector_entry_point
        return isinstance(entry, str) and entry.startswith(_STOCK_ENTRY_POINTS) and not maker.additional_wrappers

    @property
    def takes_index(self) -> bool:
        return not self.is_stock and _INDEX not in self.settings.kwargs and _INDEX in _parameters(self.creator)

    @property
    def clips_rewards(self) -> bool:
        """Whether it is an Atari game, whose rewards are by convention clipped for learning."""
        settings = self.settings
        if settings.source == "envpool":
            return "reward_clip" in pool_options(settings.name) and bool(settings.kwargs.get("reward_clip", True))
        return is_atari(self.maker) and bool(settings.kwargs.get("reward_clipping", True))

    def registration(self) -> EnvSpec | None:
        """None unless a registration alone makes the same env, and may be shared."""
        spec, kwargs = self.maker, copy.deepcopy(self.settings.kwargs)
        if not isinstance(spec, EnvSpec) or self.settings.wrappers or is_atari(spec) or callable(spec.entry_point):
            return None
        if named_in(kwargs) or "${object:" in repr(kwargs) or Secrets().hidden_in(kwargs) != kwargs:
            return None
        limit = kwargs.pop("max_episode_steps", spec.max_episode_steps)
        return replace(spec, kwargs=spec.kwargs | kwargs, max_episode_steps=limit)

    def make(self, size: int, index: int) -> Any:
        """A vector env or a tensor env of this size where there is one, and otherwise a single env."""
        # Some vector envs, ALE's among them, write into their base class's metadata, which then speaks for all others.
        shared, VectorEnv.metadata = VectorEnv.metadata, {}
        try:
            with self.process_state.active():
                kwargs = self._kwargs(index)
                os.chdir(self._first_folder)  # An earlier copy may have left it for a folder below.
                env = self._make(size, kwargs)
            if isinstance(env, VectorEnv):
                keep_endings(env)
                if env.unwrapped.metadata is VectorEnv.metadata:
                    env.unwrapped.metadata = VectorEnv.metadata
            return TupleAgents(env) if self.has_tuple_agents else env
        finally:
            VectorEnv.metadata = shared

    def _make(self, size: int, kwargs: dict[str, Any]) -> Any:
        maker, settings = self.maker, self.settings
        if not isinstance(maker, EnvSpec):
            return self._wrapped(self._make_batched(maker, size, kwargs)) if self.batched else self._make_single(kwargs)
        if maker.entry_point is None:
            return self._wrapped(gymnasium.make_vec(maker, size, "vector_entry_point", **kwargs))
        if not settings.native or settings.wrappers or maker.additional_wrappers:
            return self._make_single(kwargs)
        if is_atari(maker):
            if settings.isolated is True:
                raise Mismatch("Atari's games can share a process; remove env.isolated")
            return AtariGames.of(maker, self.code.arguments(settings.kwargs), size, self.filmed) or self._make_single(
                kwargs
            )
        if maker.vector_entry_point:
            with suppress(TypeError):  # The vector form may not take all that the single one does.
                return gymnasium.make_vec(maker, size, "vector_entry_point", **copy.deepcopy(kwargs))
        return self._make_single(kwargs)

    def _kwargs(self, index: int) -> dict[str, Any]:
        kwargs: dict[str, Any] = self.code.arguments(self.settings.kwargs)
        if self.takes_index:
            kwargs[_INDEX] = index
        if self.filmed and (self.settings.id or "render_mode" in _parameters(self.maker)):
            kwargs["render_mode"] = "rgb_array"
        return kwargs

    def _make_single(self, kwargs: dict[str, Any]) -> Any:
        if isinstance(self.maker, EnvSpec):
            refuse_other_protocols(self.creator)
            return self._wrapped(gymnasium.make(self.maker, **{"disable_env_checker": True, **kwargs}))
        wanted = _parameters(self.maker).get("num_envs")
        if wanted and wanted.default is wanted.empty and "num_envs" not in self.settings.kwargs:
            raise Mismatch("its factory takes num_envs; set env.batched: true")
        refuse_other_protocols(env := self.maker(**kwargs))
        if forms.is_zoo_env(env) or self.settings.source == "openspiel":
            return self._wrapped(env)
        if isinstance(env, VectorEnv) or forms.attribute(env, "single_action_space") is not None:
            raise Mismatch("its factory returned a vector env; set env.batched: true, and take num_envs")
        if not isinstance(env, gymnasium.Env):
            raise Mismatch(
                f"its factory must return a gymnasium.Env or a PettingZoo env, not {type(env).__name__}; "
                "a tensor env needs env.batched: true"
            )
        if self.filmed:
            env.unwrapped.render_mode = "rgb_array"
        return self._wrapped(env)

    def _make_batched(self, factory: Callable[..., Any], size: int, kwargs: dict[str, Any]) -> Any:
        place = str(open_device(self.device).place) if self.device.name == "cuda" else "cpu"
        device = {"device": place} if "device" in _parameters(factory) else {}
        if "num_envs" in self.settings.kwargs:
            raise Mismatch("its num_envs comes from rollout.envs_per_shard; remove it from env.kwargs")
        refuse_other_protocols(env := factory(num_envs=size, **{**device, **kwargs}))
        env = env if isinstance(env, VectorEnv) else protocol.conforming(env, size, place)
        if (built := forms.attribute(env, "num_envs")) != size:
            raise Mismatch(f"its factory was asked for {size} envs and built {built}")
        return env

    def _wrapped(self, env: E) -> E:
        """The first of the job's wrappers is the innermost."""
        kind, home = (VectorEnv, ".vector") if isinstance(env, VectorEnv) else (gymnasium.Env, "")
        foreign = not isinstance(env, VectorEnv) and (self.batched or not isinstance(env, gymnasium.Env))
        for index, wrapper in enumerate(self.settings.wrappers):
            key = ("env", "wrappers", index)
            if foreign and ":" not in wrapper.name:
                raise JobError(
                    f"Gymnasium's {wrapper.name} can't wrap a tensor env or a game; give your own, as module:name", key
                )
            name = wrapper.name if ":" in wrapper.name else f"gymnasium.wrappers{home}:{wrapper.name}"
            wrap = self.code.find(name, key)
            try:
                inspect.signature(wrap).bind(env, **wrapper.kwargs)
            except TypeError as error:
                takes = ", ".join(list(inspect.signature(wrap).parameters)[1:]) or "nothing"
                raise JobError(f"{wrapper.name}: {error}. Its kwargs may hold: {takes}", key) from None
            refuse_other_protocols(env := wrap(env, **self.code.arguments(wrapper.kwargs)))
            if not (hasattr(env, "step") if foreign else isinstance(env, kind)):
                raise JobError(f"{wrapper.name} must give an env, not {type(env).__name__}", key)
        return env

    def _find(self) -> Maker:
        settings = self.settings
        if settings.source == "envpool":
            pool_options(settings.name)
            return partial(Pool, settings.name)
        if module := SOURCES.get(settings.source):
            if settings.module:  # which may register it with its simulator
                self.code.module(settings.module, ("env", "id"))
            found: Maker = importlib.import_module(f"trouper.envs.{module}").maker(settings.name.rpartition(":")[2])
            return found
        if settings.factory:
            return self.code.find(settings.factory, ("env", "factory"))
        if settings.module:
            self.code.module(settings.module, ("env", "id"))
        return find_registration(settings.name.rpartition(":")[2])


def seed_spaces(env: Any, seed: int) -> None:
    """An env may draw from `space.sample()`, and a space that its class holds would be shared between copies."""
    if isinstance(env, gymnasium.Env | TupleAgents):
        for offset, name in enumerate(("observation_space", "action_space")):
            with suppress(AttributeError):  # A wrapper may be what declares the space, or a property.
                space = copy.deepcopy(getattr(env.unwrapped, name))
                space.seed((seed + offset) % 2**31)
                setattr(env.unwrapped, name, space)


def _parameters(factory: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(factory).parameters
    except ValueError:  # It is not written in Python.
        return {}
