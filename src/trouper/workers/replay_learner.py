"""The learner of SAC, TD3 and DQN: the one loop over minibatches from the replay."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from trouper.algorithms.base import ReplayAlgorithm, Round, Update, mean_metrics
from trouper.algorithms.minibatch import minibatches
from trouper.algorithms.settings.off_policy import OffPolicySettings
from trouper.arrays import Array, State
from trouper.experience import Fragment, Report
from trouper.networks.model import ActingModel
from trouper.networks.tensors import concatenate
from trouper.replay.messages import Draw, Feedback
from trouper.replay.pace import Pace
from trouper.replay.settings import ReplaySettings
from trouper.weights import Weights
from trouper.workers.learner import Learner
from trouper.workers.setup import Setup


class ReplayLearner(Learner[ActingModel, ReplayAlgorithm]):
    def __init__(
        self, setup: Setup, algorithm: OffPolicySettings, total_steps: int, threads: int, replay: ReplaySettings
    ) -> None:
        super().__init__(ActingModel, setup, algorithm, total_steps, threads)
        self._settings, self._replay = algorithm, replay
        self._updates = 0
        self._feedback: Feedback | None = None

    def learn(self, pace: Pace, *parts: Draw | Fragment) -> tuple[Report, Weights]:
        """Takes each replay shard's draw, and the round's fragments, which are only counted and measured here."""
        draws = [part for part in parts if isinstance(part, Draw)]
        fragments = [part for part in parts if isinstance(part, Fragment)]
        self._feedback = None
        return self._run_round(fragments, partial(self._update, pace, draws, fragments))

    def feedback(self) -> Feedback | None:
        """From the last round, if it made an update."""
        return self._feedback

    def state(self) -> State:
        return {**super().state(), "updates": self._updates}

    def load(self, state: State, weights: Weights) -> None:
        super().load(state, weights)
        self._updates = state["updates"]

    def _update(
        self, pace: Pace, draws: Sequence[Draw], fragments: Sequence[Fragment], now: Round, new_steps: int
    ) -> Update:
        self._fit_normalisers(fragments)
        size = self._settings.batch_size
        count = min(pace.owed(new_steps), sum(len(draw.places) for draw in draws) // size)
        if not count:
            return Update(0, {})
        errors, steps = torch.empty(count, size), []
        for i, batch in enumerate(minibatches(draws, self._model, count, size, now.value(self._replay.beta))):
            self._updates += 1
            errors[i], metrics = self._algorithm.update(batch, now, self._updates)
            steps.append(metrics)
        if self._replay.prioritized:
            self._feedback = _by_shard(draws, errors.flatten().numpy())
        # Until the first update, epsilon stays at 1: the warm-up's actions are uniformly random.
        epsilon, noise = map(now.value, self._settings.exploration())
        self._model.epsilon.fill_(epsilon)
        self._model.action_noise.fill_(noise)
        exploration = {"epsilon": epsilon} if self._model.head.kind == "greedy" else {}
        return Update(count, {**mean_metrics(steps), **exploration, "lr": now.value(self._settings.lr)})

    def _fit_normalisers(self, fragments: Sequence[Fragment]) -> None:
        """On each step once, as it arrives. The replay holds raw values, so none goes stale."""
        self._fit_reward_scale(fragments)
        names = (leaf.name for leaf in self._model.spaces.inputs if leaf.kind == "real")
        acted_on = {name: concatenate([f.observations[name][:-1] for f in fragments], 1) for name in names}
        self._model.fit_observations(acted_on, concatenate([f.valid for f in fragments], 1).flatten())


def _by_shard(draws: Sequence[Draw], errors: Array) -> Feedback:
    """`errors` are of the round's first places. The learner may have left the last ones unused."""
    used = [np.searchsorted(draw.places, len(errors)) for draw in draws]
    return Feedback(
        [draw.ids[:count].copy() for draw, count in zip(draws, used, strict=True)],
        [errors[draw.places[:count]] for draw, count in zip(draws, used, strict=True)],
    )
