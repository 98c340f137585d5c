"""Proximal policy optimisation (Schulman et al., 2017, arXiv:1707.06347)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from trouper.algorithms.base import Metrics, Round, Update, approximate_kl, explained_variance, values_around_steps
from trouper.algorithms.batch import Batch
from trouper.algorithms.dealing import deal_envs, deal_steps
from trouper.algorithms.lanes import Lanes
from trouper.algorithms.magnet import Magnet
from trouper.algorithms.optimiser import FlatAdam
from trouper.algorithms.settings.on_policy import PpoSettings
from trouper.arrays import State
from trouper.devices.base import Device
from trouper.devices.team import Team
from trouper.maths.moments import shares_of, weighted_moments
from trouper.maths.returns import gae
from trouper.networks.actor_critic import ActorCritic
from trouper.networks.distributions import barriers
from trouper.networks.encoder import Inputs
from trouper.spaces import MASK

Loss = tuple[Tensor, Metrics]

_SOFT_BOUND = 1.1  # rl_games', a little outside the actions' own


class _Dials(NamedTuple):
    """This round's values of the schedules."""

    clip: Tensor
    entropy_weight: Tensor
    barrier_weight: Tensor


def policy_losses(ratios: Tensor, advantages: Tensor, clip: Tensor) -> Tensor:
    """The clipped surrogate of each sample: no reward for moving a probability further than `clip`."""
    losses = ratios * -advantages
    return losses.clamp(min=ratios.detach().clamp(1 - clip, 1 + clip) * -advantages)


def value_losses(predictions: Tensor, old_predictions: Tensor, targets: Tensor, clip: float | None) -> Tensor:
    losses = torch.nn.functional.mse_loss(predictions, targets, reduction="none")
    if clip is None:
        return losses
    clipped = old_predictions + (predictions - old_predictions).clamp(-clip, clip)
    return torch.maximum(losses, (clipped - targets).square())


def bounds_losses(means: Tensor) -> Tensor:
    """A mean far outside the bounds gives the same clipped action whatever the noise, and so stops learning."""
    return (means.abs() - _SOFT_BOUND).clamp(min=0).square().sum(1)


def adapt_rate(lr: Tensor, kl: Tensor, wanted_kl: float) -> Tensor:
    """rl_games' rule: slow down above twice the wanted KL, and speed up below half of it."""
    quicker = torch.where(kl < wanted_kl / 2, (lr * 1.5).clamp(max=1e-2), lr)
    return torch.where(kl > 2 * wanted_kl, (lr / 1.5).clamp(min=1e-6), quicker)


class Ppo:
    def __init__(self, model: ActorCritic, settings: PpoSettings, device: Device, team: Team) -> None:
        self._model, self._settings, self._team = model, settings, team
        self._magnet = Magnet(model, settings.magnet_steps) if settings.magnet_weight else None
        barrier = settings.barrier_weight
        self._barred = sum(model.spaces.action.sizes) if barrier.start or barrier.end else 0  # options
        self._optimiser = FlatAdam(model, settings.max_grad_norm, team)
        self._lr = device.scalar(settings.lr.start)
        self._lanes = Lanes(device, team)
        self._critic_size = sum(parameter.numel() for parameter in model.critic_parameters)
        self._learn = device.graphed(self._epochs)

    def update(self, batch: Batch, now: Round) -> Update:
        settings, counts = self._settings, (self._settings.epochs, self._settings.minibatches)
        if not settings.adaptive_kl:
            self._lr.fill_(now.value(settings.lr))
        if self._magnet:
            self._magnet.follow(now.env_steps)
        dealt = deal_envs(now, *counts) if self._model.memory else deal_steps(now, len(batch.valid), *counts)
        return self._learn(batch, dealt, _Dials(*(now.scalar(getattr(settings, name)) for name in _Dials._fields)))

    def _epochs(self, batch: Batch, dealt: list[Tensor], dials: _Dials) -> Update:
        """A graph can't leave its loop, so after an early stop a GPU goes on with steps that change nothing."""
        settings, (inputs, samples, fit) = self._settings, self._prepare(batch)
        steps: list[Metrics] = []
        counted: list[Tensor] = []  # whether each step's metrics count
        stopped = self._lr.new_zeros(())

        def mean(name: str, first: int = 0) -> Tensor:
            weights = torch.stack(counted[first:])
            return torch.stack([step[name] for step in steps[first:]]) @ weights / weights.sum().clamp(min=1)

        for epoch in range(settings.epochs):
            first = len(steps)
            for chosen in dealt:
                if stopped.is_cpu and stopped:
                    break
                steps.append(metrics := self._differentiate(batch, inputs, samples, chosen[epoch], dials))
                counted.append(1 - stopped)
                # The first step always counts, or a lagging actor could stop all learning.
                if settings.target_kl and len(steps) > 1:
                    stopped = stopped.maximum((self._team.mean(metrics["kl"]) > settings.target_kl).float())
                metrics["grad_norm"] = self._optimiser.step(self._lr, stopped if settings.target_kl else None)
            if settings.adaptive_kl and len(steps) > first:
                adapted = adapt_rate(self._lr, self._team.mean(mean("kl", first)), settings.adaptive_kl)
                self._lr.copy_(torch.where(counted[first] > 0, adapted, self._lr))
        means = {name: mean(name) for name in steps[0]}
        return Update(torch.stack(counted).sum() - stopped, {**means, "explained_variance": fit, "lr": self._lr})

    @torch.no_grad()
    def _prepare(self, batch: Batch) -> tuple[Inputs, dict[str, Tensor], Tensor]:
        """The round as flat inputs and samples, and how well the critic predicted their returns."""
        model, settings, count, team = self._model, self._settings, batch.valid.numel(), self._team
        shares = shares_of(batch.valid.flatten(), team)
        observations = batch.all_observations()
        inputs = model.encode(observations)
        predictions = model.predict(model.features(inputs, sequences := batch.sequences())[1])
        values, next_values = values_around_steps(batch, model.to_values(predictions))
        advantages = gae(
            batch.rewards, values, next_values, batch.terminated, batch.truncated, settings.gamma, settings.gae_lambda
        ).flatten()
        returns = values.flatten() + advantages
        if settings.normalize_advantages:
            mean, variance = weighted_moments(advantages, shares, team)
            advantages = (advantages - mean) / (variance.sqrt() + 1e-8)
        samples = {
            "predictions": predictions[:count],
            "actions": batch.actions.flatten(0, 1),
            "log_probs": batch.log_probs.flatten(),
            "advantages": advantages,
            "targets": model.fit_targets(returns, batch.valid.flatten(), team),
            "shares": shares * settings.minibatches,
            **({MASK: observations[MASK][:count]} if MASK in observations else {}),
            **({"magnet": self._magnet.outputs(inputs, sequences)[:count]} if self._magnet else {}),
        }
        return inputs, samples, explained_variance(values.flatten(), returns, shares, team)

    def _differentiate(
        self, batch: Batch, inputs: Inputs, samples: dict[str, Tensor], chosen: Tensor, dials: _Dials
    ) -> Metrics:
        """`chosen` are rows, or for a policy with a memory, envs."""
        model, rows, (length, envs) = self._model, chosen, batch.valid.shape
        if model.memory:
            rows = (torch.arange(length, device=chosen.device)[:, None] * envs + chosen).flatten()
        inputs = {key: values.index_select(0, rows) for key, values in inputs.items()}
        for_policy, for_critic = model.features(inputs, batch.sequences(chosen))
        policy_loss = partial(self._policy_loss, for_policy, samples, rows, dials)
        critic_loss = partial(self._critic_loss, for_critic, samples, rows)
        if not model.separate:
            (first, of_policy), (second, of_critic) = policy_loss(), critic_loss()
            self._optimiser.differentiate(first + second)
            return of_policy | of_critic

        def alone(find_loss: Callable[[], Loss], parameters: Sequence[Tensor]) -> Metrics:
            loss, metrics = find_loss()
            self._optimiser.differentiate(loss, parameters)
            return metrics

        beside = self._lanes.start(partial(alone, critic_loss, model.critic_parameters), len(rows) * self._critic_size)
        return alone(policy_loss, model.policy_parameters) | beside.result()

    def _policy_loss(self, features: Tensor, samples: dict[str, Tensor], rows: Tensor, dials: _Dials) -> Loss:
        model, clip, bounds_weight = self._model, dials.clip, self._settings.bounds_weight
        actions, old_log_probs, advantages, shares = (
            samples[name].index_select(0, rows) for name in ("actions", "log_probs", "advantages", "shares")
        )
        mask = samples[MASK].index_select(0, rows) if MASK in samples else None
        log_probs, entropies = model.score(outputs := model.policy(features), mask, actions)
        log_ratios = log_probs - old_log_probs
        ratios = log_ratios.exp()
        surrogate, entropy = shares @ policy_losses(ratios, advantages, clip), shares @ entropies
        loss, metrics = (
            surrogate - dials.entropy_weight * entropy,
            {
                "policy_loss": surrogate.detach(),
                "entropy": entropy.detach(),
                "kl": shares @ approximate_kl(log_ratios.detach()),
                "clip_fraction": shares @ (ratios.detach() - 1).abs_().gt_(clip),
            },
        )
        if self._magnet:
            pull = shares @ self._magnet.divergences(outputs, samples["magnet"].index_select(0, rows), mask)
            loss, metrics = loss + self._settings.magnet_weight * pull, metrics | {"magnet_kl": pull.detach()}
        if self._barred:
            barrier = shares @ barriers(outputs, mask, model.table, self._barred)
            loss, metrics = loss + dials.barrier_weight * barrier, metrics | {"barrier_kl": barrier.detach()}
        if not bounds_weight or model.log_std is None:
            return loss, metrics
        bounds = shares @ bounds_losses(outputs[:, -len(model.log_std) :])
        return loss + bounds_weight * bounds, metrics | {"bounds_loss": bounds.detach()}

    def _critic_loss(self, features: Tensor, samples: dict[str, Tensor], rows: Tensor) -> Loss:
        settings = self._settings
        old_predictions, targets, shares = (
            samples[name].index_select(0, rows) for name in ("predictions", "targets", "shares")
        )
        loss = shares @ value_losses(self._model.predict(features), old_predictions, targets, settings.value_clip)
        return settings.value_weight * loss, {"value_loss": loss.detach()}

    def state(self) -> State:
        return {
            "optimiser": self._optimiser.state(),
            "lr": self._lr.item(),
            "magnet": self._magnet and self._magnet.state(),
        }

    def load(self, state: State) -> None:
        self._optimiser.load(state["optimiser"])
        self._lr.fill_(state["lr"])
        if self._magnet:
            self._magnet.load(state["magnet"])
