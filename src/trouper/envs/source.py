"""Finding the user's env, and building it in any process."""

import copy
import importlib
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from trouper.agents import Agents
from trouper.devices.settings import DeviceSettings
from trouper.envs.adapters import adapt
from trouper.envs.atari import Games as AtariGames
from trouper.envs.atari import is_atari
from trouper.envs.batch import EnvBatch, ShardBatch
from trouper.envs.games.base import Games, Hall
from trouper.envs.games.zoo import ZooGames, is_zoo_env
from trouper.envs.info_meter import InfoMeter
from trouper.envs.pools import Pool, pool_options
from trouper.envs.registry import find_registration
from trouper.envs.serial import SerialBatch
from trouper.envs.settings import SOURCES, TENSOR_SOURCES, EnvSettings
from trouper.envs.tensor import protocol
from trouper.errors import JobError
from trouper.randomness import GlobalGenerators, derive_seed
from trouper.spaces import Mismatch, Spaces
from trouper.user_code import UserCode

Maker = EnvSpec | Callable[..., Any]
E = TypeVar("E")


class EnvSource:
    """A job's env. It can be sent to a worker, which then searches the folders that the runner searched."""

    def __init__(self, settings: EnvSettings, code: UserCode, device: DeviceSettings | None = None) -> None:
        self.settings, self.code, self.device = settings, code, device or DeviceSettings()
        self.tensors = self.own_process = False  # which `probe` finds out, like the next
        self.has_whole_state = True
        self.agents: Agents | None = None  # if it has several
        self._kept: tuple[tuple[int, int, int], Any] | None = None
        self._maker: Maker | None = None
        self._shipped: bytes | None = None
        self._filmed = False

    def __getstate__(self) -> dict[str, Any]:
        # A worker can't find by name what the user's own script defined or registered.
        by_value = self.settings.module in ("", "__main__") and self.settings.source not in SOURCES
        shipped = cloudpickle.dumps(self.maker) if by_value else None
        return {**vars(self), "_maker": None, "_kept": None, "_shipped": shipped}

    def require_portable(self) -> None:
        try:
            self.__getstate__()
        except Exception as error:
            raise JobError(
                f"{self.settings.name} can't be sent to an actor ({error}); define it in a module and name it "
                "as module:name, or set resources.actors to 0"
            ) from None

    def filmed(self) -> "EnvSource":
        """The same env, built so that it renders."""
        if self.own_process:
            raise JobError(f"{self.settings.name} needs a process to itself, so it can't be filmed as it is scored")
        source = EnvSource(self.settings, self.code, self.device)
        source._filmed, source.tensors, source.agents = True, self.tensors, self.agents
        return source

    def keep(self, env: Any, size: int, seed: int, shard: int) -> None:
        """Holds the probe's env for whoever needs it next, since this process may be unable to build another."""
        self._kept = (size, seed, shard), env

    def release(self) -> None:
        if self._kept:
            (_, env), self._kept = self._kept, None
            protocol.close(env)

    @property
    def fits_here(self) -> bool:
        """Whether this process can have another of its envs."""
        return not self.own_process or self._kept is not None

    @contextmanager
    def building(self, seed: int, shard: int) -> Iterator[None]:
        """The generators under which a shard's tensor env is built, whether by the probe or by the shard."""
        on_gpu = self.device.open().seeded(derive_seed(seed, "globals", "build", shard)) if self.on_gpu else None
        with GlobalGenerators(seed, "build", shard).active(), on_gpu or nullcontext():
            yield

    @property
    def on_gpu(self) -> bool:
        return self.device.name == "cuda"

    def tensor_env(self, size: int, seed: int, shard: int) -> Any:
        """In the state in which the probe leaves one that it keeps."""
        if self._kept and self._kept[0] == (size, seed, shard):
            (_, env), self._kept = self._kept, None
            return env
        self.release()
        with self.building(seed, shard):
            protocol.reset(env := self.make(size), 0)
        return env

    @property
    def maker(self) -> Maker:
        """The env's registration or factory. The first use imports the user's module."""
        if self._maker is None:
            if self.batched:  # Or JAX would take three quarters of a GPU that it shares.
                os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
            with self.code.importing(self.settings.module):
                self._maker = cloudpickle.loads(self._shipped) if self._shipped else self._find()
        return self._maker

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
    def clips_rewards(self) -> bool:
        """Whether it is an Atari game, whose rewards are by convention clipped for learning."""
        settings = self.settings
        if settings.source == "envpool":
            return "reward_clip" in pool_options(settings.name) and bool(settings.kwargs.get("reward_clip", True))
        return is_atari(self.maker) and bool(settings.kwargs.get("reward_clipping", True))

    def open_for_trial(self, size: int, spaces: Spaces, seeds: np.random.Generator, seed: int) -> EnvBatch:
        if not self.tensors:
            return self.open(size, spaces, seeds, None)
        from trouper.envs.tensor.host_batch import HostBatch

        return HostBatch(
            self.tensor_env(*self._kept[0] if self._kept else (size, seed, -1)), spaces, seeds, self.device.open()
        )

    def open(self, size: int, spaces: Spaces, seeds: np.random.Generator, meter: InfoMeter | None) -> ShardBatch:
        first = self.make(size)
        if isinstance(first, VectorEnv):
            return adapt(first, spaces, seeds, meter)
        return SerialBatch(self._several(first, size), spaces, seeds, meter)

    def open_games(self, hall: Hall, seed: int, shard: int) -> Games:
        if self.tensors:
            return self.as_games(self.tensor_env(hall.size, seed, shard), hall)
        return self.as_games(self.make(hall.size), hall)

    def as_games(self, env: Any, hall: Hall) -> Games:
        """Takes what `make` gave."""
        if self.tensors:
            from trouper.envs.games.tensors import TensorGames

            return TensorGames(env, hall, self.device.open())
        return ZooGames(self._several(env, hall.size), hall) if is_zoo_env(env) else cast(Games, env.games(hall))

    def declarations(self) -> tuple[tuple[Any, Any], EnvSpec | None]:
        """One env's observation and action spaces, and its registration where that alone makes the same env."""
        env = self._kept[1] if self._kept else self.make(1)
        start = "single_" if self.batched or isinstance(env, VectorEnv) else ""
        seen, done = (protocol.attribute(env, f"{start}{name}_space") for name in ("observation", "action"))
        if not self._kept:
            protocol.close(env)
        spec, kwargs = self.maker, self._kwargs()
        if not isinstance(spec, EnvSpec) or self.settings.wrappers or is_atari(spec) or callable(spec.entry_point):
            return (seen, done), None
        limit = kwargs.pop("max_episode_steps", spec.max_episode_steps)
        return (seen, done), replace(spec, kwargs=spec.kwargs | kwargs, max_episode_steps=limit)

    def solver(self) -> Callable[[Any], float | None] | None:
        """What works out a policy's exploitability, for a game that is small enough."""
        game = self.make(1) if self.settings.source == "openspiel" else None
        return game.exploitability if game and game.solvable else None

    def _several(self, first: Any, size: int) -> list[Any]:
        envs = [first, *(self._make_single() for _ in range(size - 1))]
        if len({id(env.unwrapped) for env in envs}) < size:
            raise Mismatch("its factory returned the same env twice; it must build a new one on each call")
        return envs

    def make(self, size: int) -> Any:
        """A vector env or a tensor env of this size where there is one, and otherwise a single env."""
        # Some vector envs, ALE's among them, write into their base class's metadata, which then speaks for all others.
        shared, VectorEnv.metadata = VectorEnv.metadata, {}
        try:
            env = self._make(size)
            if isinstance(env, VectorEnv) and env.unwrapped.metadata is VectorEnv.metadata:
                env.unwrapped.metadata = VectorEnv.metadata
            return env
        finally:
            VectorEnv.metadata = shared

    def _make(self, size: int) -> Any:
        maker, settings = self.maker, self.settings
        if not isinstance(maker, EnvSpec):
            return self._wrapped(self._make_batched(maker, size)) if self.batched else self._make_single()
        if maker.entry_point is None:
            return self._wrapped(gymnasium.make_vec(maker, size, "vector_entry_point", **self._kwargs()))
        if not settings.native or settings.wrappers or maker.additional_wrappers:
            return self._make_single()
        if is_atari(maker):
            return AtariGames.of(maker, copy.deepcopy(settings.kwargs), size, self._filmed) or self._make_single()
        try:
            if maker.vector_entry_point:
                return gymnasium.make_vec(maker, size, "vector_entry_point", **self._kwargs())
        except TypeError:  # The vector form may not take all that the single one does.
            pass
        return self._make_single()

    def _kwargs(self) -> dict[str, Any]:
        """A fresh copy, so that an env that changes its arguments changes no other's."""
        kwargs, maker = copy.deepcopy(self.settings.kwargs), self.maker
        if self._filmed and (self.settings.id or "render_mode" in _parameters(maker)):
            kwargs["render_mode"] = "rgb_array"
        return kwargs

    def _make_single(self) -> Any:
        if isinstance(self.maker, EnvSpec):
            return self._wrapped(gymnasium.make(self.maker, **{"disable_env_checker": True, **self._kwargs()}))
        wanted = _parameters(self.maker).get("num_envs")
        if wanted and wanted.default is wanted.empty and "num_envs" not in self.settings.kwargs:
            raise Mismatch("its factory takes num_envs; set env.batched: true")
        env = self.maker(**self._kwargs())
        if is_zoo_env(env) or self.settings.source == "openspiel":
            return self._wrapped(env)
        if isinstance(env, VectorEnv) or protocol.attribute(env, "single_action_space") is not None:
            raise Mismatch("its factory returned a vector env; set env.batched: true, and take num_envs")
        if not isinstance(env, gymnasium.Env):
            raise Mismatch(
                f"its factory must return a gymnasium.Env or a PettingZoo env, not {type(env).__name__}; "
                "a tensor env needs env.batched: true"
            )
        if self._filmed:
            env.unwrapped.render_mode = "rgb_array"
        return self._wrapped(env)

    def _make_batched(self, factory: Callable[..., Any], size: int) -> Any:
        place = str(self.device.open().place) if self.on_gpu else "cpu"
        device = {"device": place} if "device" in _parameters(factory) else {}
        if "num_envs" in self.settings.kwargs:
            raise Mismatch("its num_envs comes from rollout.envs_per_shard; remove it from env.kwargs")
        env = factory(num_envs=size, **{**device, **self._kwargs()})
        env = env if isinstance(env, VectorEnv) else protocol.conforming(env, size, place)
        if (built := protocol.attribute(env, "num_envs")) != size:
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
            env = wrap(env, **copy.deepcopy(wrapper.kwargs))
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


def _parameters(factory: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(factory).parameters
    except ValueError:  # It is not written in Python.
        return {}
