"""An actor's side of central inference."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace

from trouper.arrays import Array
from trouper.experience import Fragment
from trouper.networks.acting import ActingPolicy
from trouper.networks.heads import Head, make_head
from trouper.networks.policies import acting_policy
from trouper.rollout.central.messages import Endpoint, Question
from trouper.rollout.env_shard import EnvShard
from trouper.rollout.setup import Setup
from trouper.spaces import MASK
from trouper.weights import Weights


class InferenceClient:
    """It steps whichever shard has its answer, while the server works on the others. Actions are still drawn here."""

    def __init__(self, setup: Setup, endpoint: Endpoint) -> None:
        self._config, self._link = setup.model_config, endpoint.connect()
        self._names = {leaf.name for leaf in setup.spaces.visible} | {MASK}
        self._policy: ActingPolicy | None = None

    def collect(
        self, shards: Mapping[int, EnvShard], weights: Weights, calling: Callable[[int], AbstractContextManager[None]]
    ) -> dict[int, Fragment]:
        """Gives a fragment of each shard. Their envs are only called inside `calling`."""
        started, heads, fragments = time.perf_counter(), self._heads(weights), dict[int, Fragment]()
        rollouts = {index: shard.roll_out(heads, weights.version) for index, shard in shards.items()}

        def advance(index: int, answer: tuple[Array, Array] | None) -> None:
            with calling(index), shards[index].stepping():
                try:
                    observations, memory, is_last = rollouts[index].send(answer) if answer else next(rollouts[index])
                except StopIteration as end:
                    fragments[index] = end.value
                    return
            seen = {name: values for name, values in observations.items() if name in self._names}
            self._link.send(Question(index, weights.version, seen, memory, is_last))

        for index in shards:
            advance(index, None)
        while len(fragments) < len(shards):
            index, scores, memory = self._link.receive()
            advance(index, (scores, memory))
        seconds = (time.perf_counter() - started) / len(shards)
        return {index: replace(fragment, seconds=seconds) for index, fragment in fragments.items()}

    def close(self) -> None:
        self._link.close()

    def _heads(self, weights: Weights) -> Callable[[float], Head]:
        if self._config.network.head:  # The user's head is a module, which needs the model around it.
            if self._policy:
                self._policy.load(weights)
            self._policy = self._policy or acting_policy(self._config, weights)
            return self._policy.head
        arrays = weights.unpack()
        return lambda epsilon_power: make_head(self._config.head, arrays, epsilon_power)
