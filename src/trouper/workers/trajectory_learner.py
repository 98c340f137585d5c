"""The learner of PPO and IMPALA: turns a round of fragments into the next version of the weights."""

from collections.abc import Sequence

from trouper.algorithms.base import Round, TrajectoryAlgorithm, Update
from trouper.experience import Report, Upcoming
from trouper.networks.actor_critic import ActorCritic
from trouper.weights import Weights
from trouper.workers.intake import Part, Portion
from trouper.workers.learner import Learner
from trouper.workers.setup import LearnerPlan


class TrajectoryLearner(Learner[ActorCritic, TrajectoryAlgorithm]):
    def __init__(self, plan: LearnerPlan) -> None:
        super().__init__(ActorCritic, plan)

    def learn(self, upcoming: Sequence[Upcoming], *parts: Part) -> tuple[Report, Weights]:
        return self._run_round(parts, upcoming, self._update)

    def _update(self, portion: Portion, now: Round, new_steps: int) -> Update:
        batch = portion.batch()
        self._fit_reward_scale(batch)
        update = self._algorithm.update(batch._replace(rewards=batch.rewards / self._model.reward_divisor), now)
        # Only now, so that the update saw observations exactly as the actors of this version did.
        self._fit_observations(batch)
        return update
