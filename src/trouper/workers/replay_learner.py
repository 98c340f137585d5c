"""The learners that learn from replay: one loop over minibatches, from replay shards or from a replay of its own."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trouper.algorithms.base import Metrics, ReplayAlgorithm, Round, Update, mean_metrics
from trouper.algorithms.device_replay import DeviceReplay
from trouper.algorithms.minibatch import Samples, gather, minibatches, windows
from trouper.algorithms.settings.off_policy import OffPolicySettings
from trouper.arrays import Array, State, on_host
from trouper.experience import ReplayReport, Report, Upcoming, share_out
from trouper.networks.model import ActingModel
from trouper.replay.messages import Feedback, SampleBatch
from trouper.replay.rate_limiter import RateLimiter
from trouper.weights import Weights
from trouper.workers.intake import Part, Portion
from trouper.workers.learner import Learner
from trouper.workers.setup import LearnerPlan


class OffPolicyLearner(Learner[ActingModel, ReplayAlgorithm]):
    """Each of a team takes its own rows of every minibatch."""

    def __init__(self, plan: LearnerPlan, leaves: Collection[str] | None) -> None:
        assert isinstance(plan.algorithm, OffPolicySettings)
        assert plan.replay
        self._settings, self._replay = plan.algorithm, plan.replay
        rows = share_out(self._settings.batch_size, plan.learners, 1)[plan.rank]
        super().__init__(ActingModel, plan, len(rows) / self._settings.batch_size, leaves)
        self._own, self._updates = slice(rows.start, rows.stop), 0
        self._step = self._device.graphed(self._algorithm.update)

    def state(self) -> State:
        return {**super().state(), "updates": self._updates}

    def load(self, state: State, weights: Weights) -> None:
        super().load(state, weights)
        self._updates = state["updates"]

    def _fit_normalisers(self, portion: Portion) -> None:
        """On each step once, as it arrives. The replay holds raw values, so none goes stale."""
        batch, model = portion.batch(), self._model
        self._fit_reward_scale(batch)
        self._fit_observations(batch)
        rewards, valid = batch.rewards.flatten(), batch.valid.flatten()
        if model.reward_size:
            model.reward_size.update(rewards, valid, self.team)
        if model.return_range:
            steps = batch.running_returns.flatten(), batch.terminated.flatten(), batch.truncated.flatten()
            model.return_range.update(rewards, *steps, valid, self._settings.gamma, self.team)
            model.fit_support()

    def _learn_from(self, fetch: Callable[[range], Samples], count: int, now: Round) -> tuple[Update, Tensor]:
        """Makes `count` updates, and also gives the absolute error of each of their samples."""
        settings, algorithm, place = self._settings, self._algorithm, self._device.place
        size, lr, beta = settings.batch_size, now.scalar(settings.lr), now.value(self._replay.beta)
        errors, steps = list[Tensor](), list[Metrics]()
        for places in windows(self._model, count, size):
            shape = (len(places) // size, size, *algorithm.noise_shape)
            noises = torch.randn(shape, generator=now.generator, device=place)[:, self._own]
            for batch, noise in zip(
                minibatches(fetch(places), self._model, size, self._own, beta), noises, strict=True
            ):
                self._updates += 1
                # The least number that the same intervals divide, so that a few graphs serve every update.
                phase = math.lcm(*(interval for interval in algorithm.intervals if self._updates % interval == 0))
                own_errors, metrics = self._step(batch, noise, lr, phase)
                errors.append(own_errors)
                steps.append(metrics)
        # Until the first update, epsilon stays at 1: the warm-up's actions are uniformly random.
        epsilon, deviation = map(now.value, settings.exploration())
        self._model.epsilon.fill_(epsilon)
        self._model.action_noise.fill_(deviation)
        exploration = {"epsilon": epsilon} if self._model.head.kind == "greedy" else {}
        every = torch.nn.functional.pad(torch.stack(errors), (self._own.start, size - self._own.stop))
        update = Update(count, {**mean_metrics(steps), **exploration, "lr": now.value(settings.lr)})
        return update, self.team.sum(every).flatten()


class ReplayLearner(OffPolicyLearner):
    def __init__(self, plan: LearnerPlan) -> None:
        standardised = filter(plan.setup.blueprint.normalize.standardises, plan.setup.spaces.inputs)
        super().__init__(plan, [leaf.name for leaf in standardised])
        self._feedback: Feedback | None = None

    def learn(self, rate_limiter: RateLimiter, *given: SampleBatch | Part) -> tuple[Report, Weights]:
        """Takes each replay shard's draw, and the round's fragments, which are only counted and measured here."""
        draws = [part for part in given if isinstance(part, SampleBatch)]
        self._errors: Tensor | None = None
        parts = [part for part in given if not isinstance(part, SampleBatch)]
        results = self._run_round(parts, (), partial(self._update, rate_limiter, draws))
        wanted = self._replay.prioritized and self._errors is not None
        self._feedback = _by_shard(draws, on_host(self._errors)) if wanted else None
        return results

    def feedback(self) -> Feedback | None:
        """From the last round, if it made an update."""
        return self._feedback

    def _update(
        self, rate_limiter: RateLimiter, draws: Sequence[SampleBatch], portion: Portion, now: Round, new_steps: int
    ) -> Update:
        self._fit_normalisers(portion)
        count = min(rate_limiter.owed(new_steps), sum(len(draw.places) for draw in draws) // self._settings.batch_size)
        if not count:
            return Update(0, {})
        update, self._errors = self._learn_from(lambda places: gather(draws, places, self._device), count, now)
        return update


class DeviceReplayLearner(OffPolicyLearner):
    """It stores each round's steps on its own device, and then samples there."""

    def __init__(self, plan: LearnerPlan) -> None:
        super().__init__(plan, None)
        with self._device.computing():  # which explains a lack of memory
            self._store = DeviceReplay(
                plan.setup.spaces, self._replay, plan.shard_sizes, self._settings.gamma, self._device
            )
        self._rate_limiter = RateLimiter(self._settings.warmup_steps, self._settings.updates_per_step)

    def learn(self, upcoming: Sequence[Upcoming], *parts: Part) -> tuple[Report, Weights]:
        report, weights = self._run_round(parts, upcoming, self._update)
        samples = report.updates * self._settings.batch_size
        return replace(report, replay=ReplayReport(self._store.size(), samples, 0.0)), weights

    def state(self) -> State:
        saved = {"rows": self._store.state(), "pace": asdict(self._rate_limiter)} if self._replay.save else None
        return {**super().state(), "replay": saved}

    def load(self, state: State, weights: Weights) -> None:
        super().load(state, weights)
        if saved := state["replay"]:
            self._store.load(saved["rows"])
            self._rate_limiter = RateLimiter(**saved["pace"])

    def _update(self, portion: Portion, now: Round, new_steps: int) -> Update:
        self._fit_normalisers(portion)
        for shard, piece in portion.pieces:
            self._store.add(shard, piece)
        count = self._rate_limiter.owed(new_steps)
        self._rate_limiter = self._rate_limiter.after(new_steps, count)
        if not count:
            return Update(0, {})
        rows = self._store.draw(count * self._settings.batch_size, now.generator)
        update, errors = self._learn_from(
            lambda places: self._store.samples(rows[places.start : places.stop]), count, now
        )
        if self._replay.prioritized:
            self._store.prioritise(rows, errors)
        return update


def _by_shard(draws: Sequence[SampleBatch], errors: Array) -> Feedback:
    """`errors` are of the round's first places. The learner may have left the last ones unused."""
    used = [np.searchsorted(draw.places, len(errors)) for draw in draws]
    return Feedback(
        [draw.ids[:count].copy() for draw, count in zip(draws, used, strict=True)],
        [errors[draw.places[:count]] for draw, count in zip(draws, used, strict=True)],
    )
