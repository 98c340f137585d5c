"""Proximal policy optimisation (Schulman et al., 2017, arXiv:1707.06347)."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from trouper.algorithms.backward import Backward
from trouper.algorithms.base import Metrics, Round, Update, approximate_kl, explained_variance, values_around_steps
from trouper.algorithms.batch import Batch
from trouper.algorithms.dealing import deal_envs, deal_steps
from trouper.algorithms.lanes import Lanes
from trouper.algorithms.optimiser import FlatAdam
from trouper.algorithms.regularisers import Regularisers
from trouper.algorithms.settings.on_policy import PpoSettings
from trouper.arrays import State
from trouper.devices.base import Device
from trouper.devices.team import Team
from trouper.maths.fusion import ALL, SUM, fused
from trouper.maths.moments import shares_of, weighted_moments
from trouper.maths.returns import gae
from trouper.networks.actor_critic import ActorCritic
from trouper.networks.encoder import Inputs
from trouper.networks.scores import scores
from trouper.spaces import MASK

_ROWS_AT_ONCE = 4096  # which bounds the memory of a wide critic's hidden layers


class _Dials(NamedTuple):
    """This round's values of the schedules."""

    clip: Tensor
    entropy_weight: Tensor
    barrier_weight: Tensor


def policy_losses(ratios: Tensor, clipped_ratios: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
    """Each sample's clipped surrogate, and its gradient in the log-probability. A cost is minus an advantage.

    There is no reward for moving a probability further than the clip.
    """
    unclipped = ratios * costs
    losses = unclipped.maximum(clipped_ratios * costs)
    return losses, unclipped * unclipped.eq(losses)


def value_errors(predictions: Tensor, old_predictions: Tensor, targets: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """The worse of each sample's errors with and without the clip, and half the gradient of its square."""
    moves, errors = predictions - old_predictions, predictions - targets
    clipped = errors + (moves.clamp(-clip, clip) - moves)
    held = clipped.abs() > errors.abs()
    return clipped.where(held, errors), errors - errors * held


@fused((0, 0, 0, 0, 0, ALL, ALL), (0, 0, SUM, SUM, SUM, SUM))
def _policy_terms(
    log_probs: Tensor, entropies: Tensor, old: Tensor, costs: Tensor, shares: Tensor, clip: Tensor, weight: Tensor
) -> tuple[Tensor, ...]:
    """The loss is the surrogate, less the weighted entropy. Gives its gradients in the first two, and the metrics."""
    ratios = (log_ratios := log_probs - old).exp()
    clipped = ratios.clamp(1 - clip, 1 + clip)
    losses, of_log_probs = policy_losses(ratios, clipped, costs)
    metrics = entropies, approximate_kl(ratios, log_ratios), clipped.ne(ratios)
    return of_log_probs, shares * -weight, losses, *(shares * metric for metric in metrics)


@fused((0, 0, 0, 0, ALL, ALL), (0, SUM))
def _value_terms(
    outputs: Tensor, targets: Tensor, shares: Tensor, old: Tensor | None, clip: float | None, weight: float
) -> tuple[Tensor, Tensor]:
    """The loss is the weighted mean of the squared errors. Gives its gradient, and that mean."""
    errors = slopes = outputs[:, 0] - targets
    if old is not None and clip:
        errors, slopes = value_errors(outputs[:, 0], old, targets, clip)
    return slopes * shares * (2 * weight), shares * errors * errors


def adapt_rate(lr: Tensor, kl: Tensor, wanted_kl: float) -> Tensor:
    """rl_games' rule: slow down above twice the wanted KL, and speed up below half of it."""
    quicker = torch.where(kl < wanted_kl / 2, (lr * 1.5).clamp(max=1e-2), lr)
    return torch.where(kl > 2 * wanted_kl, (lr / 1.5).clamp(min=1e-6), quicker)


class Ppo:
    def __init__(self, model: ActorCritic, settings: PpoSettings, device: Device, team: Team) -> None:
        self._model, self._settings, self._team = model, settings, team
        self._regularisers = Regularisers(model, settings)
        self._magnet = self._regularisers.magnet
        self._optimiser = FlatAdam(model, settings.max_grad_norm, team)
        self._lr = device.scalar(settings.lr.start)
        self._lanes = Lanes(device, team)
        self._backward = Backward(model, self._optimiser, self._lanes)
        self._critic_size = sum(parameter.numel() for parameter in model.critic.in_order)
        self._learn = device.graphed(self._epochs)

    def update(self, batch: Batch, now: Round) -> Update:
        settings, counts = self._settings, (self._settings.epochs, self._settings.minibatches)
        if not settings.adaptive_kl:
            self._lr.fill_(now.value(settings.lr))
        if self._magnet:
            self._magnet.follow(now.env_steps)
        dealt = deal_envs(now, *counts) if self._model.memory else deal_steps(now, len(batch.valid), *counts)
        return self._learn(batch, dealt, _Dials(*(now.scalar(getattr(settings, name)) for name in _Dials._fields)))

    @torch.no_grad()
    def _epochs(self, batch: Batch, dealt: list[Tensor], dials: _Dials) -> Update:
        """A graph can't leave its loop, so after an early stop a GPU goes on with steps that change nothing."""
        settings, (inputs, samples, fit) = self._settings, self._prepare(batch)
        steps: list[Metrics] = []
        counted: list[Tensor] = []  # whether each step's metrics count
        stopped, going = self._lr.new_zeros(()), self._lr.new_ones(())
        by_epoch = zip(*(chosen.unbind() for chosen in dealt), strict=True)

        def mean(name: str, first: int = 0) -> Tensor:
            weights = torch.stack(counted[first:])
            return torch.stack([step[name] for step in steps[first:]]) @ weights / weights.sum().clamp(min=1)

        for minibatches in by_epoch:
            first = len(steps)
            for chosen in minibatches:
                if settings.target_kl and stopped.is_cpu and stopped:
                    break
                steps.append(metrics := self._differentiate(batch, inputs, samples, chosen, dials))
                counted.append(going)
                # The first step always counts, or a lagging actor could stop all learning.
                if settings.target_kl and len(steps) > 1:
                    stopped = stopped.maximum((self._team.mean(metrics["kl"]) > settings.target_kl).float())
                    going = 1 - stopped
                metrics["grad_norm"] = self._optimiser.step(self._lr, stopped if settings.target_kl else None)
            if settings.adaptive_kl and len(steps) > first:
                adapted = adapt_rate(self._lr, self._team.mean(mean("kl", first)), settings.adaptive_kl)
                self._lr.copy_(torch.where(counted[first] > 0, adapted, self._lr))
        means = {name: mean(name) for name in steps[0]}
        return Update(torch.stack(counted).sum() - stopped, {**means, "explained_variance": fit, "lr": self._lr})

    def _prepare(self, batch: Batch) -> tuple[Inputs, dict[str, Tensor], Tensor]:
        """The round as flat inputs and samples, and how well the critic predicted their returns."""
        model, settings, count, team = self._model, self._settings, batch.valid.numel(), self._team
        shares = shares_of(batch.valid.flatten(), team)
        observations = batch.all_observations()
        inputs = model.encode(observations)
        features = self._backward.trunk.run(inputs, sequences := batch.sequences(), learning=False)
        predictions = self._predict(features.for_critic)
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
            "costs": advantages * shares * -settings.minibatches,
            "targets": model.fit_targets(returns, batch.valid.flatten(), team),
            "shares": shares * settings.minibatches,
            **({MASK: observations[MASK][:count]} if MASK in observations else {}),
            **({"magnet": self._magnet.outputs(inputs, sequences)[:count]} if self._magnet else {}),
        }
        return inputs, samples, explained_variance(values.flatten(), returns, shares, team)

    def _predict(self, features: Tensor) -> Tensor:
        if not features.is_cpu:
            return self._model.predict(features)

        @torch.no_grad()
        def predict(some: Tensor) -> Tensor:
            return torch.cat([self._model.predict(part) for part in some.split(_ROWS_AT_ONCE)])

        first, second = features.tensor_split(2)
        beside = self._lanes.start(partial(predict, second), len(second) * self._critic_size)
        return torch.cat([predict(first), beside.result()])

    def _differentiate(
        self, batch: Batch, inputs: Inputs, samples: dict[str, Tensor], chosen: Tensor, dials: _Dials
    ) -> Metrics:
        """`chosen` are rows, or for a policy with a memory, envs."""
        model, rows = self._model, chosen
        if model.memory:
            length, envs = batch.valid.shape
            rows = (torch.arange(length, device=chosen.device)[:, None] * envs + chosen).flatten()
        inputs = {key: values.index_select(0, rows) for key, values in inputs.items()}
        features = self._backward.trunk.run(inputs, batch.sequences(chosen))
        # The critic has less to do, so it is the one that waits for a thread to wake.
        beside = self._lanes.start(
            partial(self._critic, features.for_critic, samples, rows), len(rows) * self._critic_size
        )
        (first, of_policy), (second, of_critic) = (
            self._policy(features.for_policy, samples, rows, dials),
            beside.result(),
        )
        self._backward.trunk.backward(features, first, second)
        return of_policy | of_critic

    def _policy(
        self, features: Tensor, samples: dict[str, Tensor], rows: Tensor, dials: _Dials
    ) -> tuple[Tensor, Metrics]:
        actions, old_log_probs, costs, shares = (
            samples[name].index_select(0, rows) for name in ("actions", "log_probs", "costs", "shares")
        )
        mask, of_magnet = (
            samples[name].index_select(0, rows) if name in samples else None for name in (MASK, "magnet")
        )
        run = self._model.policy.run(features)
        scored = scores(self._model, run.outputs, mask, actions)
        of_log_probs, of_entropies, *sums = _policy_terms(
            scored.log_probs, scored.entropies, old_log_probs, costs, shares, dials.clip, dials.entropy_weight
        )
        gradient = scored.backward(of_log_probs, of_entropies)
        metrics = dict(zip(("policy_loss", "entropy", "kl", "clip_fraction"), sums, strict=True))
        if self._regularisers.wanted:
            more, terms = self._regularisers.differentiate(run.outputs, of_magnet, mask, shares, dials.barrier_weight)
            gradient, metrics = gradient.plus(more), metrics | terms
        return self._backward.policy(run, gradient), metrics

    @torch.no_grad()
    def _critic(self, features: Tensor, samples: dict[str, Tensor], rows: Tensor) -> tuple[Tensor, Metrics]:
        run, clip = self._model.critic.run(features), self._settings.value_clip
        targets, shares = (samples[name].index_select(0, rows) for name in ("targets", "shares"))
        old = samples["predictions"].index_select(0, rows) if clip else None
        gradient, loss = _value_terms(run.outputs, targets, shares, old, clip, self._settings.value_weight)
        return self._backward.critic(run, gradient), {"value_loss": loss}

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
