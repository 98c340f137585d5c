"""IMPALA (Espeholt et al., 2018, arXiv:1802.01561): one pass over each trajectory, corrected by V-trace."""

from itertools import pairwise

import torch
from torch import Tensor

from trouper.algorithms.base import Round, Update, approximate_kl, explained_variance, mean_metrics
from trouper.algorithms.batch import Batch
from trouper.algorithms.optimiser import FlatAdam
from trouper.algorithms.settings import ImpalaSettings
from trouper.arrays import State
from trouper.maths.returns import vtrace
from trouper.networks.actor_critic import ActorCritic
from trouper.spaces import MASK


def impala_loss(
    model: ActorCritic, batch: Batch, settings: ImpalaSettings, entropy_weight: float
) -> tuple[Tensor, dict[str, Tensor]]:
    observations = batch.flat_observations()
    features = model.encode(observations)
    steps = batch.rewards.numel()
    mask = observations[MASK][:steps] if MASK in observations else None
    log_probs, entropies = model.score(features[:steps], mask, batch.actions.flatten(0, 1))
    predictions = model.predict(features)
    rows = batch.valid_rows()

    def valid(tensor: Tensor) -> Tensor:
        return tensor.flatten().index_select(0, rows)

    with torch.no_grad():
        values, next_values = batch.pair_values(model.to_values(predictions))
        log_ratios = log_probs.view(values.shape) - batch.log_probs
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
        returns = valid(returns)
        targets = model.fit_targets(returns)
        # In the critic's units, so that the weights of the three losses suit any scale of reward.
        advantages = valid(advantages) / model.value_deviation

    policy = -(valid(log_probs) * advantages).mean()
    value = torch.nn.functional.mse_loss(valid(predictions), targets)
    entropy = valid(entropies).mean()
    return policy + settings.value_weight * value - entropy_weight * entropy, {
        "policy_loss": policy.detach(),
        "value_loss": value.detach(),
        "entropy": entropy.detach(),
        "kl": approximate_kl(valid(log_ratios)),
        "explained_variance": explained_variance(valid(values), returns),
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
                steps.append({**metrics, "grad_norm": self._optimiser.step(loss, lr)})
        return Update(len(steps), {**mean_metrics(steps), "lr": lr})

    def state(self) -> State:
        return {"optimiser": self._optimiser.state()}

    def load(self, state: State) -> None:
        self._optimiser.load(state["optimiser"])
