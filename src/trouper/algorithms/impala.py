"""IMPALA (Espeholt et al., 2018, arXiv:1802.01561): one pass over each trajectory, corrected by V-trace."""

import torch
from torch import Tensor

from trouper.algorithms.base import Metrics, Round, Update, approximate_kl, assess, explained_variance, mean_metrics
from trouper.algorithms.batch import Batch
from trouper.algorithms.optimiser import FlatAdam
from trouper.algorithms.settings.on_policy import ImpalaSettings
from trouper.arrays import State
from trouper.devices.base import Device
from trouper.devices.team import Team
from trouper.maths.moments import shares_of
from trouper.maths.returns import vtrace
from trouper.networks.actor_critic import ActorCritic


def impala_loss(
    model: ActorCritic, batch: Batch, settings: ImpalaSettings, entropy_weight: Tensor, team: Team
) -> tuple[Tensor, Metrics]:
    shares = shares_of(batch.valid.flatten(), team)
    log_probs, entropies, predictions, values, next_values = assess(model, batch)

    with torch.no_grad():
        log_ratios = log_probs.view_as(values) - batch.log_probs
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
        targets = model.fit_targets(returns.flatten(), batch.valid.flatten(), team)
        # In the critic's units, so that the weights of the three losses suit any scale of reward.
        advantages = advantages.flatten() / model.value_deviation

    policy = -(shares * advantages) @ log_probs
    value = shares @ (predictions - targets).square()
    entropy = shares @ entropies
    return policy + settings.value_weight * value - entropy_weight * entropy, {
        "policy_loss": policy.detach(),
        "value_loss": value.detach(),
        "entropy": entropy.detach(),
        "kl": shares @ approximate_kl(log_ratios.flatten()),
        "explained_variance": explained_variance(values.detach().flatten(), returns.flatten(), shares, team),
    }


class Impala:
    def __init__(self, model: ActorCritic, settings: ImpalaSettings, device: Device, team: Team) -> None:
        self._model, self._settings, self._team = model, settings, team
        self._optimiser = FlatAdam(model, settings.max_grad_norm, team)
        self._learn = device.graphed(self._pass)

    def update(self, batch: Batch, now: Round) -> Update:
        return self._learn(batch, now.scalar(self._settings.lr), now.scalar(self._settings.entropy_weight))

    def _pass(self, batch: Batch, lr: Tensor, entropy_weight: Tensor) -> Update:
        """The envs are dealt to the minibatches in turn, so that every learner has some of each."""
        parts, steps = self._settings.minibatches, []
        for first in range(parts):
            part = batch.envs(first, len(batch.memory), parts)
            loss, metrics = impala_loss(self._model, part, self._settings, entropy_weight, self._team)
            self._optimiser.differentiate(loss)
            steps.append({**metrics, "grad_norm": self._optimiser.step(lr)})
        return Update(parts, {**mean_metrics(steps), "lr": lr})

    def state(self) -> State:
        return {"optimiser": self._optimiser.state()}

    def load(self, state: State) -> None:
        self._optimiser.load(state["optimiser"])
