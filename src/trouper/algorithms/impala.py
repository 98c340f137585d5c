"""IMPALA (Espeholt et al., 2018, arXiv:1802.01561): one pass over each trajectory, corrected by V-trace."""

from itertools import pairwise

import torch
from torch import Tensor

from trouper.algorithms.base import Round, Update, approximate_kl, assess, explained_variance, mean_metrics
from trouper.algorithms.batch import Batch
from trouper.algorithms.optimiser import FlatAdam
from trouper.algorithms.settings.on_policy import ImpalaSettings
from trouper.arrays import State
from trouper.maths.returns import vtrace
from trouper.networks.actor_critic import ActorCritic


def impala_loss(
    model: ActorCritic, batch: Batch, settings: ImpalaSettings, entropy_weight: float
) -> tuple[Tensor, dict[str, Tensor]]:
    shares = batch.shares()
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
        targets = model.fit_targets(returns.flatten(), batch.valid.flatten())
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
        "explained_variance": explained_variance(values.detach().flatten(), returns.flatten(), shares),
    }


class Impala:
    def __init__(self, model: ActorCritic, settings: ImpalaSettings) -> None:
        self._model = model
        self._settings = settings
        self._optimiser = FlatAdam(model, settings.max_grad_norm)

    def update(self, batch: Batch, now: Round) -> Update:
        settings = self._settings
        lr, envs = now.value(settings.lr), batch.rewards.shape[1]
        steps = []
        for start, stop in pairwise(envs * i // settings.minibatches for i in range(settings.minibatches + 1)):
            part = batch.envs(start, stop)
            if part.valid.any():
                loss, metrics = impala_loss(self._model, part, settings, now.value(settings.entropy_weight))
                self._optimiser.differentiate(loss)
                steps.append({**metrics, "grad_norm": self._optimiser.step(lr)})
        return Update(len(steps), {**mean_metrics(steps), "lr": lr})

    def state(self) -> State:
        return {"optimiser": self._optimiser.state()}

    def load(self, state: State) -> None:
        self._optimiser.load(state["optimiser"])
