"""A job's env: what is known about it, and opening a batch of its copies in any process."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, cast

import numpy as np
from gymnasium.envs.registration import EnvSpec

from trouper.agents import Agents
from trouper.devices.opening import open_device
from trouper.devices.settings import DeviceSettings
from trouper.envs import forms
from trouper.envs.adapters import adapt
from trouper.envs.batch import EnvBatch, ShardBatch
from trouper.envs.builder import EnvBuilder, seed_spaces
from trouper.envs.forms import Form
from trouper.envs.games.base import Games, Hall
from trouper.envs.games.zoo import ZooGames
from trouper.envs.info_meter import InfoMeter
from trouper.envs.isolated import IsolatedEnv, saver_of
from trouper.envs.mujoco_batch import MujocoBatch, is_locomotion
from trouper.envs.serial import SerialBatch, SerialEpisodes
from trouper.envs.settings import EnvSettings
from trouper.envs.state.keeper import StateKeeper
from trouper.envs.tensor import protocol
from trouper.errors import JobError
from trouper.randomness import GlobalGenerators, derive_seed
from trouper.spaces import Mismatch, Spaces
from trouper.user_code import UserCode

EVALUATION = -1
"""Stands for evaluation where a shard's number is asked for."""


class EnvSource:
    """It can be sent to a worker."""

    def __init__(self, settings: EnvSettings, code: UserCode, shard_sizes: tuple[int, ...]) -> None:
        self.settings, self.code, self.builder = settings, code, EnvBuilder(settings, code)
        self.shard_sizes = shard_sizes
        self._kept: tuple[tuple[int, int, int], Any] | None = None
        # The probe and the examination find out the rest.
        self.form = Form.SINGLE
        self.tensors = self.own_process = False
        self.isolated = settings.isolated is True
        self.has_whole_state = True
        self.agents: Agents | None = None  # if it has several
        self.libraries: set[str] = set()  # that its code imports
        self.known_quirks: set[str] = set()  # of `trouper.envs.quirks`

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_kept": None}

    def require_portable(self) -> None:
        self.code.objects.require_portable()
        try:
            self.builder.__getstate__()
        except Exception as error:
            raise JobError(
                f"{self.settings.name} can't be sent to an actor ({error}); define it in a module and name it "
                "as module:name, or set resources.actors to 0"
            ) from None

    @property
    def device(self) -> DeviceSettings:
        return self.builder.device

    @property
    def copies(self) -> int:
        """Of all of the job's shards."""
        return sum(self.shard_sizes)

    @property
    def on_gpu(self) -> bool:
        return self.device.name == "cuda"

    @property
    def may_be_served(self) -> bool:
        """Whether central inference can act for it. A tensor env, or a shard with a GPU, runs the policy itself."""
        return not (self.tensors or self.on_gpu or self.agents)

    def filmed(self) -> "EnvSource":
        """The same env, built so that it renders."""
        if self.own_process:
            raise JobError(f"{self.settings.name} needs a process to itself, so it can't be filmed as it is scored")
        source = copy.copy(self)
        source.builder = copy.copy(self.builder)
        source.builder.filmed = True
        return source

    def form_of(self, env: Any) -> Form:
        """Isaac Lab's envs derive from Gymnasium's single env, though each holds a batch."""
        form = forms.form_of(env)
        return Form.OTHER if self.builder.batched and form is not Form.VECTOR else form

    def first_index(self, shard: int) -> int:
        """Copies are numbered through the shards, and evaluation's come after them all."""
        return self.copies if shard == EVALUATION else sum(self.shard_sizes[:shard])

    def keep(self, env: Any, size: int, seed: int, shard: int) -> None:
        """Holds the probe's env for whoever needs it next, since this process may be unable to build another."""
        self._kept = (size, seed, shard), env

    def release(self) -> None:
        if self._kept:
            (_, env), self._kept = self._kept, None
            with self.builder.process_state.active():
                forms.close(env)

    @property
    def fits_here(self) -> bool:
        """Whether this process can have another of its envs."""
        return not self.own_process or self._kept is not None

    @contextmanager
    def building(self, seed: int, shard: int) -> Iterator[None]:
        """The generators under which a shard's tensor env is built, whether by the probe or by the shard."""
        on_gpu = open_device(self.device).seeded(derive_seed(seed, "globals", "build", shard)) if self.on_gpu else None
        with GlobalGenerators(seed, "build", shard).active(), on_gpu or nullcontext():
            yield

    def tensor_env(self, size: int, seed: int, shard: int) -> Any:
        """In the state in which the probe leaves one that it keeps."""
        if self._kept and self._kept[0] == (size, seed, shard):
            (_, env), self._kept = self._kept, None
            return env
        self.release()
        with self.building(seed, shard):
            protocol.reset(env := self.builder.make(size, self.first_index(shard)), 0)
        return env

    def make(self, size: int, index: int, seed: int) -> Any:
        """One copy. It is a vector env or a tensor env of this size where there is one."""
        if self.isolated:
            return IsolatedEnv(self.builder, size, index, seed, self.libraries)
        seed_spaces(env := self.builder.make(size, index), derive_seed(seed, "spaces", index))
        return env

    def open(
        self, size: int, spaces: Spaces, seeds: np.random.Generator, meter: InfoMeter, seed: int, shard: int
    ) -> ShardBatch:
        envs = self._copies(size, seed, shard)
        if self.form is Form.VECTOR:
            return adapt(envs[0], spaces, seeds, meter, self._keeper(envs))
        is_plain = self.settings.native and self.builder.is_stock and not (self.isolated or meter.reads_every_step)
        if is_plain and is_locomotion(envs[0]):
            return MujocoBatch(envs, spaces, seeds, meter)
        return SerialBatch(envs, spaces, seeds, meter, self._keeper(envs))

    def open_for_trial(
        self, size: int, spaces: Spaces, seeds: np.random.Generator, meter: InfoMeter, seed: int
    ) -> EnvBatch:
        if self.tensors:
            from trouper.envs.tensor.host_batch import HostBatch

            env = self.tensor_env(*self._kept[0] if self._kept else (size, seed, EVALUATION))
            return HostBatch(env, spaces, seeds, meter, open_device(self.device))
        envs = self._copies(size, seed, EVALUATION)
        if self.form is Form.VECTOR:
            return adapt(envs[0], spaces, seeds, meter, None)
        return SerialEpisodes(envs, spaces, seeds, meter, None)

    def open_games(self, hall: Hall, seed: int, shard: int) -> Games:
        envs = [self.tensor_env(hall.size, seed, shard)] if self.tensors else self._copies(hall.size, seed, shard)
        return self.as_games(envs, hall, None if shard == EVALUATION else self._keeper(envs))

    def as_games(self, envs: list[Any], hall: Hall, keeper: StateKeeper | None) -> Games:
        if self.tensors:
            from trouper.envs.games.tensors import TensorGames

            return TensorGames(envs[0], hall, open_device(self.device))
        return cast(Games, envs[0].games(hall)) if self.form is Form.OTHER else ZooGames(envs, hall, keeper)

    def declarations(self) -> tuple[tuple[Any, Any], EnvSpec | None]:
        """One env's observation and action spaces, and its registration where that alone makes the same env."""
        with self.builder.process_state.active():
            env = self._kept[1] if self._kept else self.make(1, self.first_index(EVALUATION), 0)
            start = "" if self.form is Form.SINGLE else "single_"
            seen, done = (forms.attribute(env, f"{start}{name}_space") for name in ("observation", "action"))
            if not self._kept:
                forms.close(env)
        return (seen, done), self.builder.registration()

    def solver(self) -> Callable[[Any], float | None] | None:
        """What works out a policy's exploitability, for a game that is small enough."""
        game = self.builder.make(1, 0) if self.settings.source == "openspiel" else None
        return game.exploitability if game and game.solvable else None

    def _copies(self, size: int, seed: int, shard: int) -> list[Any]:
        """Just one, where that holds a whole batch. If one fails to start, the others are closed."""
        count, envs = 1 if self.form in (Form.VECTOR, Form.OTHER) else size, []
        with ExitStack() as exits:
            for offset in range(count):
                envs.append(self.make(size, self.first_index(shard) + offset, seed))
                exits.callback(forms.close, envs[-1])
            if any(self.form_of(env) is not self.form for env in envs):
                raise Mismatch("its factory returned another kind of env than it did before")
            if count > 1 and len({id(env.unwrapped) for env in envs}) < count:
                raise Mismatch("its factory returned the same env twice; it must build a new one on each call")
            exits.pop_all()
        return envs

    def _keeper(self, envs: list[Any]) -> StateKeeper | None:
        if self.tensors or self.form is Form.OTHER or self.builder.is_stock:
            return None
        copies = len(self.shard_sizes) if self.form is Form.VECTOR else self.copies
        return StateKeeper([saver_of(env) for env in envs], copies)
