"""IMPALA (Espeholt et al., 2018, arXiv:1802.01561): one pass over each trajectory, corrected by V-trace."""

import torch
from torch import Tensor

from trouper.algorithms.backward import Backward
from trouper.algorithms.base import (
    Metrics,
    Round,
    Update,
    approximate_kl,
    explained_variance,
    mean_metrics,
    values_around_steps,
)
from trouper.algorithms.batch import Batch
from trouper.algorithms.lanes import Lanes
from trouper.algorithms.optimiser import FlatAdam
from trouper.algorithms.settings.on_policy import ImpalaSettings
from trouper.arrays import State
from trouper.devices.base import Device
from trouper.devices.team import Team
from trouper.maths.moments import shares_of
from trouper.maths.returns import vtrace
from trouper.networks.actor_critic import ActorCritic
from trouper.networks.scores import scores
from trouper.spaces import MASK


class Impala:
    def __init__(self, model: ActorCritic, settings: ImpalaSettings, device: Device, team: Team) -> None:
        self._model, self._settings, self._team = model, settings, team
        self._optimiser = FlatAdam(model, settings.max_grad_norm, team)
        self._backward = Backward(model, self._optimiser, Lanes(device, team))
        self._learn = device.graphed(self._pass)

    def update(self, batch: Batch, now: Round) -> Update:
        return self._learn(batch, now.scalar(self._settings.lr), now.scalar(self._settings.entropy_weight))

    @torch.no_grad()
    def _pass(self, batch: Batch, lr: Tensor, entropy_weight: Tensor) -> Update:
        """The envs are dealt to the minibatches in turn, so that every learner has some of each."""
        parts, steps = self._settings.minibatches, []
        for first in range(parts):
            metrics = self._differentiate(batch.envs(first, len(batch.memory), parts), entropy_weight)
            steps.append({**metrics, "grad_norm": self._optimiser.step(lr)})
        return Update(parts, {**mean_metrics(steps), "lr": lr})

    def _differentiate(self, batch: Batch, entropy_weight: Tensor) -> Metrics:
        """The loss is the policy gradient's, plus the weighted squared errors, less the weighted entropy."""
        model, settings, team = self._model, self._settings, self._team
        valid, observations = batch.valid.flatten(), batch.all_observations()
        count, shares = len(valid), shares_of(valid, team)
        features = self._backward.trunk.run(model.encode(observations), batch.sequences())
        policy, critic = model.policy.run(features.for_policy[:count]), model.critic.run(features.for_critic)
        mask = observations[MASK][:count] if MASK in observations else None
        scored, predictions = scores(model, policy.outputs, mask, batch.actions.flatten(0, 1)), critic.outputs[:, 0]

        values, next_values = values_around_steps(batch, model.to_values(predictions))
        log_ratios = scored.log_probs.view_as(values) - batch.log_probs
        returns, advantages = vtrace(
            batch.rewards,
            values,
            next_values,
            batch.terminated,
            batch.truncated,
            log_ratios,
            settings.gamma,
            settings.vtrace_lambda,
            settings.rho_clip,
            settings.c_clip,
        )
        errors = predictions[:count] - model.fit_targets(returns.flatten(), valid, team)
        # In the critic's units, so that the weights of the three losses suit any scale of reward.
        costs = (advantages.flatten() * shares).div_(-model.value_deviation)
        of_predictions = torch.zeros_like(predictions)  # The last ones are only bootstrapped from.
        torch.mul(weighted := errors * shares, 2 * settings.value_weight, out=of_predictions[:count])

        backward = self._backward
        first = backward.policy(policy, scored.backward(costs, shares * -entropy_weight))
        backward.trunk.backward(features, first, backward.critic(critic, of_predictions))
        return {
            "policy_loss": costs.dot(scored.log_probs),
            "value_loss": weighted.dot(errors),
            "entropy": shares.dot(scored.entropies),
            "kl": shares.dot(approximate_kl(log_ratios.exp(), log_ratios).flatten()),
            "explained_variance": explained_variance(values.flatten(), returns.flatten(), shares, team),
        }

    def state(self) -> State:
        return {"optimiser": self._optimiser.state()}

    def load(self, state: State) -> None:
        self._optimiser.load(state["optimiser"])
