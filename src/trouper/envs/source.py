"""Finding the user's env, and building it in any process."""

import difflib
import importlib
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from trouper.envs.batch import EnvBatch
from trouper.envs.info_meter import InfoMeter
from trouper.envs.modules import search_first
from trouper.envs.serial import SerialBatch
from trouper.envs.settings import EnvSettings
from trouper.envs.vector import AnyVectorEnv, adapt
from trouper.errors import JobError
from trouper.randomness import GlobalGenerators
from trouper.spaces import Mismatch, Spaces

Maker = EnvSpec | Callable[..., Any]


class EnvSource:
    """A job's env. It can be sent to a worker, which then searches the folders that the runner searched."""

    def __init__(self, settings: EnvSettings, folders: Sequence[str] = ()) -> None:
        self.settings = settings
        self._folders = list(folders)
        self._fallback_folders = [os.path.abspath(folder) for folder in sys.path]
        self._maker: Maker | None = None
        self._shipped: bytes | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A worker can't find by name what the user's own script defined or registered.
        by_value = self.settings.module in ("", "__main__")
        return {**vars(self), "_maker": None, "_shipped": cloudpickle.dumps(self.maker) if by_value else None}

    def require_portable(self) -> None:
        try:
            self.__getstate__()
        except Exception as error:
            raise JobError(
                f"{self.settings.name} can't be sent to an actor ({error}); define it in a module and name it "
                "as module:name, or set resources.actors to 0"
            ) from None

    @property
    def maker(self) -> Maker:
        """The env's registration or factory. The first use imports the user's module."""
        if self._maker is None:
            search_first(self._folders, self.settings.module)
            sys.path += [folder for folder in self._fallback_folders if folder not in sys.path]
            # What a module draws at random as it loads must be the same in every process.
            with GlobalGenerators(0, "import").active():
                self._maker = cloudpickle.loads(self._shipped) if self._shipped else self._find()
        return self._maker

    @property
    def versioned_id(self) -> str | None:
        """The job's id, with the version that a bare name stands for today."""
        if not isinstance(self.maker, EnvSpec):
            return None
        return f"{self.settings.module}:{self.maker.id}".removeprefix(":")

    def open(self, size: int, spaces: Spaces, seeds: np.random.Generator, meter: InfoMeter | None = None) -> EnvBatch:
        first = self.make(size)
        if isinstance(first, VectorEnv):
            return adapt(first, spaces, seeds, meter)
        envs = [first, *(self._make_single() for _ in range(size - 1))]
        if len({id(env.unwrapped) for env in envs}) < size:
            raise Mismatch("its factory returned the same env twice; it must build a new one on each call")
        return SerialBatch(envs, spaces, seeds, meter)

    def make(self, size: int) -> gymnasium.Env[Any, Any] | AnyVectorEnv:
        """A vector env of this size where there is one, and otherwise a single env."""
        maker, settings = self.maker, self.settings
        if not isinstance(maker, EnvSpec):
            return self._make_batched(maker, size) if settings.batched else self._make_single()
        wanted = settings.native or maker.entry_point is None
        if maker.vector_entry_point and not maker.additional_wrappers and wanted:
            try:
                return gymnasium.make_vec(maker, size, "vector_entry_point", **self._kwargs())
            except TypeError:  # The vector form may not take all that the single one does.
                if maker.entry_point is None:
                    raise
        return self._make_single()

    def _kwargs(self) -> dict[str, Any]:
        """A fresh copy, so that an env that changes its arguments changes no other's."""
        return self.settings.model_copy(deep=True).kwargs

    def _make_single(self) -> gymnasium.Env[Any, Any]:
        if isinstance(self.maker, EnvSpec):
            return gymnasium.make(self.maker, **{"disable_env_checker": True, **self._kwargs()})
        env = self.maker(**self._kwargs())
        if isinstance(env, VectorEnv):
            raise Mismatch("its factory returned a vector env; set env.batched: true, and take num_envs")
        if not isinstance(env, gymnasium.Env):
            raise Mismatch(f"its factory must return a gymnasium.Env, not {type(env).__name__}")
        return env

    def _make_batched(self, factory: Callable[..., Any], size: int) -> AnyVectorEnv:
        device = {"device": "cpu"} if "device" in inspect.signature(factory).parameters else {}
        if "num_envs" in self.settings.kwargs:
            raise Mismatch("its num_envs comes from rollout.envs_per_shard; remove it from env.kwargs")
        env = factory(num_envs=size, **{**device, **self._kwargs()})
        if not isinstance(env, VectorEnv):
            raise Mismatch(f"a batched factory must return a Gymnasium VectorEnv, not {type(env).__name__}")
        if env.num_envs != size:
            raise Mismatch(f"its factory was asked for {size} envs and built {env.num_envs}")
        return env

    def _find(self) -> Maker:
        key = ("env", "id" if self.settings.id else "factory")
        name = self.settings.name.rpartition(":")[2]
        module = self._import(key) if self.settings.module else None
        if self.settings.id:
            return _registration(name)
        try:
            factory = pkgutil.resolve_name(self.settings.name)
        except (AttributeError, ValueError):
            names = [known for known in dir(module) if not known.startswith("_")]
            hint = _suggest(name, names)
            if self.settings.module == "__main__":
                hint = "; a script defined it, so move it to a module and pass env.factory=MODULE:NAME"
            raise JobError(f"{self.settings.module} has no {name!r}{hint}", key) from None
        if not callable(factory):
            raise JobError(f"{self.settings.name} must be a class or function that builds an env", key)
        return factory  # type: ignore[no-any-return]

    def _import(self, key: tuple[str, str]) -> Any:
        name = self.settings.module
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            nearby = [module.name for module in pkgutil.iter_modules(self._folders)]
            raise JobError(
                f"no module {name!r} is in {', '.join(self._folders)} or on PYTHONPATH"
                + _suggest(name.removesuffix(".py"), nearby),
                key,
            ) from None


def _registration(name: str) -> EnvSpec:
    spec = gymnasium.registry.get(name)
    with suppress(gymnasium.error.Error):
        namespace, stem, version = registration.parse_env_id(name)
        if spec is None and version is None:
            latest = registration.find_highest_version(namespace, stem)
            spec = gymnasium.registry.get(registration.get_env_id(namespace, stem, latest))
    if spec is None:
        hint = _suggest(name, list(gymnasium.registry)) or "; write module:id if a module of yours registers it"
        raise JobError(f"no Gymnasium env is registered as {name!r}{hint}", ("env", "id"))
    from_script = {
        field: registration.load_env_creator(entry)
        for field in ("entry_point", "vector_entry_point")
        if isinstance(entry := getattr(spec, field), str) and entry.startswith("__main__:")
    }
    return replace(spec, **from_script)  # type: ignore[arg-type]


def _suggest(name: str, known: list[str]) -> str:
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f"; did you mean {by_lower_case[nearest[0]]}?" if nearest else ""
