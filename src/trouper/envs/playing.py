"""One copy of an env that takes random actions, the same in every process, so that what it gives can be compared."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import reduce
from itertools import islice
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from trouper.agents import Agents
from trouper.arrays import Array, Tree, is_tensor, mapped
from trouper.devices.opening import open_device
from trouper.envs import forms, stacks
from trouper.envs.adapters import adapt
from trouper.envs.batch import EnvBatch, Outcome
from trouper.envs.describe import describe, limited, text_keys
from trouper.envs.forms import Form
from trouper.envs.games import zoo
from trouper.envs.games.base import Hall
from trouper.envs.quirks import GIVES_MASKS, LATE_MASK
from trouper.envs.serial import SerialBatch
from trouper.envs.source import EnvSource
from trouper.envs.state.keeper import StateKeeper
from trouper.envs.state.saver import StateSaver
from trouper.envs.tensor import protocol
from trouper.randomness import GlobalGenerators, differing, stream
from trouper.spaces import MASK_KEY, Spaces, random_actions

_STEPS_FOR_MAXIMA = 2


class Checksums(NamedTuple):
    """Of one step."""

    observations: int
    rewards: int
    endings: int


Trace = list[Checksums]


class Place(NamedTuple):
    """A copy is built as it would be for this shard of a job with this seed."""

    size: int
    seed: int
    shard: int


class PlayedCopy:
    """Building it tells `source` what kind of env it has. Its spaces have a mask wherever one could come."""

    spaces: Spaces  # with several agents, the first one's
    agents: Agents | None = None

    def __init__(self, source: EnvSource, place: Place, companion: bool = False) -> None:
        """A `companion` has another index and other seeds, to play beside a first copy."""
        self._source, self._place, self._key = source, place, "companion" if companion else "probe"
        self._globals = GlobalGenerators(place.seed, self._key)
        self.episodes = 0  # that the first env has finished
        self.maxima: dict[str, float] = {}  # of each leaf, over the first steps
        self.quirks: dict[str, str] = {}
        self.text: list[str] = []
        index = source.first_index(place.shard) + place.size * companion
        with source.builder.process_state.active(), source.building(place.seed, place.shard), ExitStack() as exits:
            self.env = source.make(place.size, index, place.seed)
            exits.callback(forms.close, self.env)
            source.form = source.form_of(self.env)
            self._describe()
            exits.pop_all()
        with self._globals.active():  # which takes in torch's generator, if the env has loaded it
            pass
        self._fresh_globals = self._globals.state()

    def steps(self, saver: StateSaver | None = None) -> Iterator[Checksums]:
        """It starts new episodes and goes on for ever. A `saver` is marked after the first reset."""
        keeper = StateKeeper([saver], copies=1) if saver else None
        steps = self._game_steps(self.agents, keeper) if self.agents else self._batch_steps(keeper)
        while True:
            with self.active():
                checksums = next(steps)
            yield checksums

    def transitions(self, count: int) -> Iterator[stacks.Step]:
        """Call it while this copy is `active`."""
        envs = self.start(None)
        before, live = deepcopy((envs.observations, envs.live))
        for outcome in islice(self._random_steps(envs), count):
            yield (
                {name: values[live] for name, values in before.items()},
                {name: values[live] for name, values in envs.observations.items()},
                (outcome.terminated | outcome.truncated)[live],
            )
            before, live = deepcopy((envs.observations, envs.live))

    def start(self, keeper: StateKeeper | None) -> EnvBatch:
        source, seeds = self._source, stream(0, self._key, "episodes")
        envs: EnvBatch
        if source.tensors:
            from trouper.envs.tensor.host_batch import HostBatch

            envs = HostBatch(self.env, self.spaces, seeds, None, open_device(source.device))
        elif source.form is Form.VECTOR:
            envs = adapt(self.env, self.spaces, seeds, None, keeper)
        else:
            envs = SerialBatch([self.env], self.spaces, seeds, None, keeper)
        envs.quirks |= self.quirks
        self.quirks = envs.quirks
        envs.reset()
        return envs

    def global_generators_used(self) -> set[str]:
        return differing(self._fresh_globals, self._globals.state())

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._source.builder.process_state.active(), self._globals.active():
            yield

    def close(self) -> None:
        with self.active():
            env, self.env = self.env, None  # One that has no `close` may free its simulator when it is dropped.
            forms.close(env)

    def _describe(self) -> None:
        source, env = self._source, self.env
        if forms.is_zoo_env(env):
            agents, seen = zoo.describe_agents(env), env.observation_space(env.possible_agents[0])
        elif source.settings.source == "openspiel":
            agents, seen = env.describe_agents(), None
        elif source.builder.batched and forms.attribute(env, "possible_agents") is not None:
            from trouper.envs.games.tensors import describe_agents

            agents, seen, source.tensors = describe_agents(env), None, True
        else:
            seen, done = (env.observation_space, env.action_space) if source.form is Form.SINGLE else self._batched()
            self.spaces, self.text = limited(describe(seen, done, masked=True), source.settings), text_keys(seen)
            return
        each = tuple(limited(own, source.settings) for own in agents.spaces)
        self.agents = Agents(names=agents.names, spaces=each, state=agents.state)
        self.spaces, self.text = each[0], text_keys(seen)

    def _batched(self) -> tuple[Any, Any]:
        """The spaces of one of a batch's envs."""
        source, kinds = self._source, list[bool]()
        observations, info = protocol.reset(self.env, 0)
        mapped(lambda value: kinds.append(is_tensor(value)), observations)
        if MASK_KEY in info or forms.mask_method(self.env):  # A simulator that the run will keep is not played.
            self.quirks[GIVES_MASKS] = LATE_MASK
        source.tensors = any(kinds) or source.form is Form.OTHER
        source.own_process = source.tensors and protocol.needs_own_process(self.env)
        return forms.attribute(self.env, "single_observation_space"), forms.attribute(self.env, "single_action_space")

    def _random_steps(self, envs: EnvBatch) -> Iterator[Outcome]:
        generator = stream(0, self._key, "actions")
        envs.check()
        while True:
            envs.check(outcome := envs.step(random_actions(envs.spaces, envs.observations, generator)))
            yield outcome

    def _batch_steps(self, keeper: StateKeeper | None) -> Iterator[Checksums]:
        envs = self.start(keeper)
        for step, outcome in enumerate(self._random_steps(envs)):
            self._note_maxima(step, envs.observations)
            self.episodes += bool(outcome.terminated[0] or outcome.truncated[0])
            seen = [*envs.observations.values(), *(outcome.final_observations or {}).values()]
            yield Checksums(_crc(seen), _crc([outcome.rewards]), _crc([outcome.terminated, outcome.truncated]))

    def _game_steps(self, agents: Agents, keeper: StateKeeper | None) -> Iterator[Checksums]:
        size = self._place.size if self._source.tensors else 1
        games = self._source.as_games([self.env], Hall(size, agents, True, stream(0, self._key, "episodes")), keeper)
        generator, kinds, step = stream(0, self._key, "actions"), np.tile(agents.kinds, size), 0
        self.quirks = games.quirks
        games.start(np.arange(size))
        while True:
            actions, seen = games.blank_actions(), list[Array]()
            for kind in actions:
                if len(slots := np.flatnonzero(games.acting.ravel() & (kinds == kind))):
                    self._note_maxima(step, view := games.view(slots, False))
                    actions[kind][slots] = random_actions(agents.spaces[kind], view, generator)
                    seen += view.values()
            games.check(turn := games.step(actions))
            if turn.over.any():
                games.start(np.flatnonzero(turn.over))
            self.episodes, step = self.episodes + bool(turn.over[0]), step + 1
            yield Checksums(_crc(seen), _crc([turn.rewards]), _crc([turn.terminated, turn.truncated, turn.over]))

    def _note_maxima(self, step: int, observations: Tree) -> None:
        """A leaf that holds a fraction is no grid of codes, so it gets infinity."""
        for name, values in observations.items() if step < _STEPS_FOR_MAXIMA else ():
            is_whole = values.dtype.kind != "f" or not (values % 1).any()
            self.maxima[name] = max(self.maxima.get(name, 0), float(values.max()) if is_whole else np.inf)


def _crc(arrays: Iterable[Array]) -> int:
    return reduce(lambda total, array: crc32(np.ascontiguousarray(array).data, total), arrays, 0)
