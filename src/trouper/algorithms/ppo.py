"""Proximal policy optimisation (Schulman et al., 2017, arXiv:1707.06347)."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import repeat

import torch
from torch import Tensor

from trouper.algorithms.base import Round, Update, approximate_kl, explained_variance, mean_metrics, values_around_steps
from trouper.algorithms.batch import Batch
from trouper.algorithms.lanes import Lanes
from trouper.algorithms.optimiser import FlatAdam
from trouper.algorithms.settings.on_policy import PpoSettings
from trouper.arrays import State
from trouper.maths.moments import weighted_moments
from trouper.maths.returns import gae
from trouper.networks.actor_critic import ActorCritic
from trouper.networks.encoder import Inputs
from trouper.networks.memory import Sequences
from trouper.spaces import MASK

Loss = tuple[Tensor, dict[str, Tensor]]  # with its metrics


def policy_losses(ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """The clipped surrogate of each sample: no reward for moving a probability further than `clip`."""
    losses = ratios * -advantages
    return losses.clamp(min=ratios.detach().clamp(1 - clip, 1 + clip) * -advantages)


def value_losses(predictions: Tensor, old_predictions: Tensor, targets: Tensor, clip: float | None) -> Tensor:
    losses = torch.nn.functional.mse_loss(predictions, targets, reduction="none")
    if clip is None:
        return losses
    clipped = old_predictions + (predictions - old_predictions).clamp(-clip, clip)
    return torch.maximum(losses, (clipped - targets).square())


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
        self._lanes = Lanes()
        self._critic_size = sum(parameter.numel() for parameter in model.critic_parameters)

    def update(self, batch: Batch, now: Round) -> Update:
        settings = self._settings
        if not settings.adaptive_kl:
            self._lr = now.value(settings.lr)
        inputs, samples, fit = self._prepare(batch)
        steps: list[dict[str, Tensor]] = []
        for _ in range(settings.epochs):
            first, stopped = len(steps), False
            for rows, sequences in self._minibatches(batch, now):
                chosen = {key: values.index_select(0, rows) for key, values in inputs.items()}
                steps.append(metrics := self._differentiate(chosen, sequences, samples, rows, now))
                # The first step always counts, or a lagging actor could stop all learning.
                if settings.target_kl and len(steps) > 1 and metrics["kl"] > settings.target_kl:
                    stopped = True
                    break
                metrics["grad_norm"] = self._optimiser.step(self._lr)
            if settings.adaptive_kl:
                self._lr = adapt_rate(self._lr, mean_metrics(steps[first:])["kl"], settings.adaptive_kl)
            if stopped:
                break
        return Update(len(steps) - stopped, {**mean_metrics(steps), "explained_variance": fit, "lr": self._lr})

    def _minibatches(self, batch: Batch, now: Round) -> Iterator[tuple[Tensor, Sequences | None]]:
        """One epoch's rows: of single steps, or of whole trajectories for a policy with a memory."""
        (length, envs), parts = batch.valid.shape, self._settings.minibatches
        if not self._model.memory:
            yield from zip(torch.from_numpy(now.generator.permutation(length * envs)).tensor_split(parts), repeat(None))
            return
        for some in torch.from_numpy(now.generator.permutation(envs)).tensor_split(parts):
            yield (torch.arange(length)[:, None] * envs + some).flatten(), batch.sequences(some)

    @torch.no_grad()
    def _prepare(self, batch: Batch) -> tuple[Inputs, dict[str, Tensor], float]:
        """The round as flat inputs and samples, and how well the critic predicted their returns."""
        model, settings, count, shares = self._model, self._settings, batch.valid.numel(), batch.shares()
        observations = batch.all_observations()
        inputs = model.encode(observations)
        predictions = model.predict(model.features(inputs, batch.sequences())[1])
        values, next_values = values_around_steps(batch, model.to_values(predictions))
        advantages = gae(
            batch.rewards, values, next_values, batch.terminated, batch.truncated, settings.gamma, settings.gae_lambda
        ).flatten()
        returns = values.flatten() + advantages
        if settings.normalize_advantages:
            mean, variance = weighted_moments(advantages, shares)
            advantages = (advantages - mean) / (variance.sqrt() + 1e-8)
        samples = {
            "predictions": predictions[:count],
            "actions": batch.actions.flatten(0, 1),
            "log_probs": batch.log_probs.flatten(),
            "advantages": advantages,
            "targets": model.fit_targets(returns, batch.valid.flatten()),
            "shares": shares * settings.minibatches,
            **({MASK: observations[MASK][:count]} if MASK in observations else {}),
        }
        return inputs, samples, explained_variance(values.flatten(), returns, shares).item()

    def _differentiate(
        self, inputs: Inputs, sequences: Sequences | None, samples: dict[str, Tensor], rows: Tensor, now: Round
    ) -> dict[str, Tensor]:
        model = self._model
        for_policy, for_critic = model.features(inputs, sequences)
        policy_loss = partial(self._policy_loss, for_policy, samples, rows, now)
        critic_loss = partial(self._critic_loss, for_critic, samples, rows)
        if not model.separate:
            (first, of_policy), (second, of_critic) = policy_loss(), critic_loss()
            self._optimiser.differentiate(first + second)
            return of_policy | of_critic

        def alone(find_loss: Callable[[], Loss], parameters: Sequence[Tensor]) -> dict[str, Tensor]:
            loss, metrics = find_loss()
            self._optimiser.differentiate(loss, parameters)
            return metrics

        beside = self._lanes.start(partial(alone, critic_loss, model.critic_parameters), len(rows) * self._critic_size)
        return alone(policy_loss, model.policy_parameters) | beside.result()

    def _policy_loss(self, features: Tensor, samples: dict[str, Tensor], rows: Tensor, now: Round) -> Loss:
        clip = now.value(self._settings.clip)
        actions, old_log_probs, advantages, shares = (
            samples[name].index_select(0, rows) for name in ("actions", "log_probs", "advantages", "shares")
        )
        mask = samples[MASK].index_select(0, rows) if MASK in samples else None
        log_probs, entropies = self._model.score(features, mask, actions)
        log_ratios = log_probs - old_log_probs
        ratios = log_ratios.exp()
        surrogate, entropy = shares @ policy_losses(ratios, advantages, clip), shares @ entropies
        return surrogate.sub(entropy, alpha=now.value(self._settings.entropy_weight)), {
            "policy_loss": surrogate.detach(),
            "entropy": entropy.detach(),
            "kl": shares @ approximate_kl(log_ratios.detach()),
            "clip_fraction": shares @ (ratios.detach() - 1).abs_().gt_(clip),
        }

    def _critic_loss(self, features: Tensor, samples: dict[str, Tensor], rows: Tensor) -> Loss:
        settings = self._settings
        old_predictions, targets, shares = (
            samples[name].index_select(0, rows) for name in ("predictions", "targets", "shares")
        )
        loss = shares @ value_losses(self._model.predict(features), old_predictions, targets, settings.value_clip)
        return settings.value_weight * loss, {"value_loss": loss.detach()}

    def state(self) -> State:
        return {"optimiser": self._optimiser.state(), "lr": self._lr}

    def load(self, state: State) -> None:
        self._optimiser.load(state["optimiser"])
        self._lr = state["lr"]
