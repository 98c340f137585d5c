"""The learner of PPO and IMPALA: turns a round of fragments into the next version of the weights."""

from collections.abc import Sequence
from dataclasses import replace

from trouper.algorithms.base import Round, TrajectoryAlgorithm, Update
from trouper.algorithms.batch import Batch
from trouper.algorithms.settings.base import BaseSettings
from trouper.experience import Fragment, Report
from trouper.networks.actor_critic import ActorCritic
from trouper.weights import Weights
from trouper.workers.learner import Learner
from trouper.workers.setup import Setup


class TrajectoryLearner(Learner[ActorCritic, TrajectoryAlgorithm]):
    def __init__(self, setup: Setup, algorithm: BaseSettings, total_steps: int, threads: int) -> None:
        super().__init__(ActorCritic, setup, algorithm, total_steps, threads)

    def learn(self, *fragments: Fragment) -> tuple[Report, Weights]:
        return self._run_round(fragments, lambda now, _: self._update(fragments, now))

    def _update(self, fragments: Sequence[Fragment], now: Round) -> Update:
        batch = Batch.join(fragments)
        self._fit_reward_scale(fragments)
        update = self._algorithm.update(replace(batch, rewards=batch.rewards / self._model.reward_scale), now)
        # Only now, so that the update saw observations exactly as the actors of this version did.
        acted_on = {name: values[:-1] for name, values in batch.observations.items()}
        self._model.fit_observations(acted_on, batch.valid.flatten())
        return update
