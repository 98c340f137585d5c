"""The learner: turns a round of fragments into the next version of the weights."""

import math
import pkgutil
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from trouper.algorithms.base import Algorithm, Round, Update
from trouper.algorithms.batch import Batch
from trouper.algorithms.reward_scale import RunningReturns
from trouper.algorithms.settings import AlgorithmSettings
from trouper.arrays import State
from trouper.errors import RunError
from trouper.experience import RECENT_EPISODES, Episodes, Fragment, Report, Totals, add_totals
from trouper.machine import keep_freed_memory, use_one_thread
from trouper.networks.actor_critic import ActorCritic
from trouper.networks.settings import NormalizeSettings
from trouper.randomness import GlobalGenerators, stream
from trouper.weights import Weights
from trouper.workers.setup import Setup


class Learner:
    def __init__(
        self,
        setup: Setup,
        algorithm: AlgorithmSettings,
        normalize: NormalizeSettings,
        total_steps: int,
        threads: int,
    ) -> None:
        keep_freed_memory()
        use_one_thread()
        self._seed, self._total_steps, self._threads = setup.seed, total_steps, threads
        with GlobalGenerators(setup.seed, "network").active():
            self._model = ActorCritic(setup.spaces, setup.network, normalize)
        self._algorithm: Algorithm = pkgutil.resolve_name(algorithm.implementation)(self._model, algorithm)
        self._arrays = {name: tensor.numpy() for name, tensor in self._model.state_dict().items()}  # views
        self._returns = RunningReturns(algorithm.gamma) if normalize.rewards else None
        self._version = self._env_steps = 0

    def weights(self) -> Weights:
        return Weights.pack(self._version, self._arrays)

    def learn(self, *fragments: Fragment) -> tuple[Report, Weights]:
        started = time.perf_counter()
        env_steps = sum(int(np.count_nonzero(fragment.valid)) for fragment in fragments)
        torch.set_num_threads(self._threads)
        try:
            update = self._update(fragments) if env_steps else Update(0, {})
        finally:
            torch.set_num_threads(1)  # what an env that shares this process must see
        self._env_steps += env_steps
        self._refuse_non_finite(update)
        lags = [self._version - fragment.version for fragment in fragments]
        self._version += 1

        totals: Totals = {name: [value, 1] for name, value in update.metrics.items()}
        totals["policy_lag"] = [sum(lags), len(lags)]
        for fragment in fragments:
            add_totals(totals, fragment.info)
        episodes = Episodes.in_order([fragment.episodes for fragment in fragments])
        weights = self.weights()
        return Report(
            env_steps=env_steps,
            updates=update.gradient_steps,
            episodes=len(episodes.returns),
            recent_returns=episodes.returns[-RECENT_EPISODES:].tolist(),
            recent_lengths=episodes.lengths[-RECENT_EPISODES:].tolist(),
            totals=totals,
            most_lag=max(lags),
            collect_seconds=[(fragment.shard, fragment.seconds) for fragment in fragments],
            learn_seconds=time.perf_counter() - started,
        ), weights

    def _update(self, fragments: Sequence[Fragment]) -> Update:
        batch = Batch.join(fragments)
        if self._returns:
            running = torch.tensor(self._returns.advance(fragments))
            scale = self._model.fit_reward_scale(running.flatten(), batch.valid.flatten())
            batch = replace(batch, rewards=batch.rewards / scale)
        now = Round(self._env_steps, self._total_steps, stream(self._seed, "minibatches", self._version))
        update = self._algorithm.update(batch, now)
        # Only now, so that the update saw observations exactly as the actors of this version did.
        acted_on = {name: values[:-1] for name, values in batch.observations.items()}
        self._model.fit_observations(acted_on, batch.valid.flatten())
        return update

    def _refuse_non_finite(self, update: Update) -> None:
        broken = [name for name, value in update.metrics.items() if not math.isfinite(value)]
        broken = broken or [name for name, array in self._arrays.items() if not np.isfinite(array).all()]
        if broken:
            raise RunError(
                f"non-finite {', '.join(broken)} in the update at step {self._env_steps:,}; "
                "lower algorithm.lr, or bring the env's rewards and observations to a smaller scale"
            )

    def state(self) -> State:
        """Everything but the weights."""
        return {
            "env_steps": self._env_steps,
            "algorithm": self._algorithm.state(),
            "returns": self._returns.state() if self._returns else {},
        }

    def load(self, state: State, weights: Weights) -> None:
        for name, array in weights.unpack().items():
            self._arrays[name][...] = array
        self._version, self._env_steps = weights.version, state["env_steps"]
        self._algorithm.load(state["algorithm"])
        if self._returns:
            self._returns.load(state["returns"])

    def close(self) -> None:
        """It holds nothing but memory."""
