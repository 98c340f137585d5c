"""Proximal policy optimisation (Schulman et al., 2017, arXiv:1707.06347)."""

import torch
from torch import Tensor

from trouper.algorithms.base import Round, Update, approximate_kl, explained_variance, mean_metrics
from trouper.algorithms.batch import Batch
from trouper.algorithms.optimiser import FlatAdam
from trouper.algorithms.settings import PpoSettings
from trouper.arrays import State
from trouper.maths.returns import gae
from trouper.networks.actor_critic import ActorCritic
from trouper.spaces import MASK


def policy_loss(ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """The clipped surrogate: no reward for moving a probability further than `clip`."""
    with torch.no_grad():
        clipped = ratios.clamp(1 - clip, 1 + clip) * advantages
        free = ratios * advantages <= clipped
    return -torch.where(free, ratios * advantages, clipped).mean()


def value_loss(predictions: Tensor, old_predictions: Tensor, targets: Tensor, clip: float | None) -> Tensor:
    if clip is None:
        return torch.nn.functional.mse_loss(predictions, targets)
    clipped = old_predictions + (predictions - old_predictions).clamp(-clip, clip)
    return torch.maximum((predictions - targets).square(), (clipped - targets).square()).mean()


def adapt_rate(lr: float, kl: float, wanted_kl: float) -> float:
    """rl_games' rule: slow down above twice the wanted KL, and speed up below half of it."""
    if kl > 2 * wanted_kl:
        return max(lr / 1.5, 1e-6)
    if kl < wanted_kl / 2:
        return min(lr * 1.5, 1e-2)
    return lr


class Ppo:
    def __init__(self, model: ActorCritic, settings: PpoSettings) -> None:
        self._model = model
        self._settings = settings
        self._optimiser = FlatAdam(model, settings.max_grad_norm)
        self._lr = settings.lr.start

    def update(self, batch: Batch, now: Round) -> Update:
        settings = self._settings
        if not settings.adaptive_kl:
            self._lr = now.value(settings.lr)
        samples, fit = self._prepare(batch)
        count = len(samples["targets"])
        steps: list[dict[str, Tensor]] = []
        for _ in range(settings.epochs):
            order = torch.from_numpy(now.generator.permutation(count))
            parts = order.tensor_split(min(settings.minibatches, count))
            first, stopped = len(steps), False
            for rows in parts:
                loss, metrics = self._loss({k: v.index_select(0, rows) for k, v in samples.items()}, now)
                steps.append(metrics)
                # The first step always counts, or a lagging actor could stop all learning.
                if settings.target_kl and len(steps) > 1 and metrics["kl"] > settings.target_kl:
                    stopped = True
                    break
                metrics["grad_norm"] = self._optimiser.step(loss, self._lr)
            if settings.adaptive_kl:
                self._lr = adapt_rate(self._lr, mean_metrics(steps[first:])["kl"], settings.adaptive_kl)
            if stopped:
                break
        taken = sum("grad_norm" in step for step in steps)
        return Update(taken, {**mean_metrics(steps), "explained_variance": fit, "lr": self._lr})

    @torch.no_grad()
    def _prepare(self, batch: Batch) -> tuple[dict[str, Tensor], float]:
        """The valid steps as flat samples, and how well the critic predicted their returns."""
        model, settings = self._model, self._settings
        observations = batch.flat_observations()
        features = model.encode(observations)
        predictions = model.predict(features)
        values, next_values = batch.pair_values(model.to_values(predictions))
        advantages = gae(
            batch.rewards,
            values,
            next_values,
            batch.terminated,
            batch.truncated,
            settings.gamma,
            settings.gae_lambda,
        )
        flat = {
            "features": features,
            "predictions": predictions,
            "actions": batch.actions.flatten(0, 1),
            "log_probs": batch.log_probs.flatten(),
            "values": values.flatten(),
            "advantages": advantages.flatten(),
            **({MASK: observations[MASK]} if MASK in observations else {}),
        }
        rows = batch.valid_rows()
        samples = {name: tensor.index_select(0, rows) for name, tensor in flat.items()}
        values, advantages = samples.pop("values"), samples["advantages"]
        samples["targets"] = model.fit_targets(values + advantages)
        if settings.normalize_advantages:
            samples["advantages"] = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
        return samples, explained_variance(values, values + advantages).item()

    def _loss(self, samples: dict[str, Tensor], now: Round) -> tuple[Tensor, dict[str, Tensor]]:
        model, settings, clip = self._model, self._settings, now.value(self._settings.clip)
        log_probs, entropies = model.score(samples["features"], samples.get(MASK), samples["actions"])
        log_ratios = log_probs - samples["log_probs"]
        ratios = log_ratios.exp()
        predictions = model.predict(samples["features"])
        policy = policy_loss(ratios, samples["advantages"], clip)
        value = value_loss(predictions, samples["predictions"], samples["targets"], settings.value_clip)
        entropy = entropies.mean()
        loss = policy + settings.value_weight * value - now.value(settings.entropy_weight) * entropy
        return loss, {
            "policy_loss": policy.detach(),
            "value_loss": value.detach(),
            "entropy": entropy.detach(),
            "kl": approximate_kl(log_ratios.detach()),
            "clip_fraction": ((ratios.detach() - 1).abs() > clip).float().mean(),
        }

    def state(self) -> State:
        return {"optimiser": self._optimiser.state(), "lr": self._lr}

    def load(self, state: State) -> None:
        self._optimiser.load(state["optimiser"])
        self._lr = state["lr"]
