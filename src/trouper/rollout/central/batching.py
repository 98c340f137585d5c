"""Running the policy on fixed groups of shards.

A group's batch always has the same shape, and each shard the same rows in it. The rows of a shard that hasn't asked
hold older observations. So a shard's answer is the same, to the bit, whichever others ask with it and whenever.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from trouper.arrays import Array, Tree
from trouper.devices.settings import DeviceSettings
from trouper.networks.acting import ActingPolicy
from trouper.networks.policies import acting_policy
from trouper.randomness import stream
from trouper.rollout.central.messages import Answer, Question
from trouper.rollout.setup import Setup
from trouper.weights import Weights

_MOST_POLICIES = 3  # that are loaded at once, since shards may be at different versions


@dataclass(frozen=True)
class InferencePlan:
    setup: Setup
    device: DeviceSettings
    sizes: dict[int, int]  # the number of envs in each shard that is served
    lag: int
    mixes_rows: bool  # whether the policy's rounding may depend on the other rows, so that shards can't share a batch

    @property
    def groups(self) -> list[list[int]]:
        """The two halves of the shards. While one is served, the other steps its envs."""
        if self.mixes_rows:
            return [[shard] for shard in self.sizes]
        shards, half = list(self.sizes), (len(self.sizes) + 1) // 2
        return [group for group in (shards[:half], shards[half:]) if group]


class _Batch:
    def __init__(self, sizes: dict[int, int]) -> None:
        ends = accumulate(sizes.values())
        self._rows = {shard: slice(end - size, end) for (shard, size), end in zip(sizes.items(), ends, strict=True)}
        self._size = sum(sizes.values())
        self._observations: Tree = {}

    def answer(self, policy: ActingPolicy, questions: Sequence[Question]) -> list[Answer]:
        if not self._observations:  # Every row starts as a real observation, since zeros may be outside the space.
            first = questions[0].observations
            self._observations = {name: np.repeat(values[:1], self._size, 0) for name, values in first.items()}
        memory: Array = policy.blank_memory(self._size)
        for question in questions:
            rows = self._rows[question.shard]
            for name, values in question.observations.items():
                self._observations[name][rows] = values
            if question.memory is not None:
                memory[rows] = question.memory
        scores, memory = policy.step(self._observations, memory)
        asked = {question.shard: self._rows[question.shard] for question in questions}
        return [Answer(shard, scores[rows].copy(), memory[rows].copy()) for shard, rows in asked.items()]


class Batcher:
    def __init__(self, plan: InferencePlan) -> None:
        self._plan = plan
        self._batches = [_Batch({shard: plan.sizes[shard] for shard in group}) for group in plan.groups]
        self.group_of = {shard: index for index, group in enumerate(plan.groups) for shard in group}
        self.versions: dict[int, Weights] = {}
        self._policies: dict[int, ActingPolicy] = {}  # by version, with the one that was used last at the end

    def add(self, weights: Weights) -> None:
        """Keeps every version that a fragment may still be collected with."""
        kept = {version: own for version, own in self.versions.items() if version >= weights.version - self._plan.lag}
        self.versions = kept | {weights.version: weights}

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        """Makes one forward pass for each group and version among the questions."""
        alike: dict[tuple[int, int], list[Question]] = {}
        for question in questions:
            alike.setdefault((question.version, self.group_of[question.shard]), []).append(question)
        answers = []
        for (version, group), own in alike.items():
            answers += self._batches[group].answer(self._policy(version), own)
        return answers

    def _policy(self, version: int) -> ActingPolicy:
        policy = self._policies.pop(version, None) or self._loaded(self.versions[version])
        self._policies[version] = policy
        return policy

    def _loaded(self, weights: Weights) -> ActingPolicy:
        setup, device = self._plan.setup, self._plan.device
        if len(self._policies) < min(_MOST_POLICIES, self._plan.lag + 1):
            policy = acting_policy(setup.model_config, weights, device if device.name == "cuda" else None)
            policy.use_graphs()
        else:
            policy = self._policies.pop(next(iter(self._policies)))
            policy.load(weights)
        if setup.model_config.head.noisy:
            policy.perturb(stream(setup.seed, "noisy layers", "central", weights.version))
        return policy
