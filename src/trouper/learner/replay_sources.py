"""The sources that give an off-policy algorithm transitions: from the replay service, or from the learner's device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trouper.algorithms.configs.off_policy import OffPolicyConfig
from trouper.arrays import Array, State, aligned_empty, on_host
from trouper.batches.joint import JointTransitions, joint_transitions
from trouper.batches.metrics import Metrics
from trouper.batches.transitions import Samples, Transitions, transitions
from trouper.devices.base import Device
from trouper.devices.context import current
from trouper.experience import ReplayReport, share_out
from trouper.learner.intake import Portion
from trouper.learner.models import AnyModel, central_of, fit_goals_to_both, fit_normalisers
from trouper.learner.plan import LearnerPlan
from trouper.learner.sources import Source, Update, UpdateMethod, explore_as_scheduled
from trouper.learner.update_loop import Batches, UpdateLoop
from trouper.networks.team_model import TeamModel
from trouper.replay.device_replay import DeviceReplay
from trouper.replay.messages import Feedback, FromReplay, SampleBatch
from trouper.replay.rate_limiter import RateLimiter

_FEATURES_AT_ONCE = 2**20
_SHARE_OF_LARGEST = 0.9  # in a sequence's priority, as in R2D2


class _TransitionSource(Source):
    """Each of several learners takes its own rows of every minibatch."""

    def __init__(self, plan: LearnerPlan, config: OffPolicyConfig, device: Device) -> None:
        assert plan.replay
        self._config, self._replay, self._device = config, plan.replay, device
        self._rows = share_out(config.batch_size, plan.learners, 1)[plan.rank]
        self.weight, self._updates = len(self._rows) / config.batch_size, 0
        self._has_teacher = plan.teacher is not None
        self._features = (plan.team.stored_spaces if plan.team else plan.setup.spaces).features

    def state(self) -> State:
        return {"updates": self._updates}

    def load(self, state: State) -> None:
        self._updates = state["updates"]

    def _learn_from(
        self, model: AnyModel, update: UpdateMethod, fetch: Callable[[range], Samples], count: int
    ) -> tuple[Update, Tensor | None]:
        """Makes `count` updates. With prioritised replay, it also gives the absolute error of each of their samples."""
        context, size, rows = current(), self._config.batch_size, self._rows
        now = context.env_steps, context.total_steps
        loop = UpdateLoop(update, self._updates, self._replay.prioritized)
        beta, burn_in, metrics = self._replay.beta.at(*now), self._replay.burn_in or 0, Metrics()
        prepare = partial(transitions, size=size, rows=rows, beta=beta, burn_in=burn_in, keeps_raw=self._has_teacher)
        for places in _parts(count, size, self._features * self._replay.window):
            samples = fetch(places)
            batches = (
                joint_transitions(samples, model, prepare) if isinstance(model, TeamModel) else prepare(samples, model)
            )
            if self.rnd:
                whole = batches.team if isinstance(batches, JointTransitions) else batches
                batches = _with_bonuses(batches, self.rnd.bonuses(whole.next_inputs, whole.discounts > 0))
                metrics = metrics or self.rnd.learn(whole.next_inputs, whole.discounts > 0)
            loop.run(batches)
        self._updates = loop.updates
        explore_as_scheduled(model, self._config, *now)
        done = Update(count, loop.metrics() | metrics)
        if not self._replay.prioritized:
            return done, None
        errors = loop.errors().abs()
        if length := self._replay.sequence_length:  # One large error in a sequence would be lost in its mean.
            by_sequence = errors.unflatten(1, (-1, length))
            errors = torch.lerp(by_sequence.mean(2), by_sequence.amax(2), _SHARE_OF_LARGEST)
        every = torch.nn.functional.pad(errors, (rows.start, size - rows.stop))
        return done, context.team.sum(every).flatten()


class ReplayServiceSource(_TransitionSource):
    """The replay shards have drawn its samples. The round's fragments are only counted and measured here."""

    def __init__(self, plan: LearnerPlan, config: OffPolicyConfig, device: Device) -> None:
        super().__init__(plan, config, device)
        standardised = filter(plan.setup.model_config.normalize.standardises, plan.setup.spaces.inputs)
        self.leaves = None if plan.team else [leaf.name for leaf in standardised]
        self._pending: tuple[Sequence[SampleBatch], Tensor] | None = None  # the round's draws, and their errors

    def learn(
        self, model: AnyModel, update: UpdateMethod, portion: Portion, new_steps: int, given: Sequence[FromReplay]
    ) -> Update:
        (rate_limiter,) = (own for own in given if isinstance(own, RateLimiter))
        draws = [own for own in given if isinstance(own, SampleBatch)]
        fit_normalisers(model, steps := portion.steps(), self._config.gamma)
        if self._replay.hindsight:
            fit_goals_to_both(central_of(model), steps)
        count = min(rate_limiter.owed(new_steps), sum(len(draw.places) for draw in draws) // self._config.batch_size)
        if not count:
            return Update(0, {})
        done, errors = self._learn_from(model, update, lambda places: gather(draws, places, self._device), count)
        self._pending = None if errors is None else (draws, errors)
        return done

    def feedback(self) -> Feedback | None:
        if not self._pending:
            return None
        (draws, errors), self._pending = self._pending, None
        return _by_shard(draws, on_host(errors))


class DeviceReplaySource(_TransitionSource):
    """It stores each round's steps on the learner's device, and then samples there."""

    def __init__(self, plan: LearnerPlan, config: OffPolicyConfig, device: Device) -> None:
        super().__init__(plan, config, device)
        with device.computing():  # which explains a lack of memory
            self.store = DeviceReplay(plan.setup.spaces, self._replay, plan.shard_sizes, config.gamma, device)
        self._rate_limiter = RateLimiter(config.warmup_steps, config.updates_per_step)

    def learn(
        self, model: AnyModel, update: UpdateMethod, portion: Portion, new_steps: int, given: Sequence[FromReplay]
    ) -> Update:
        for shard, piece in portion.pieces:
            self.store.add(shard, piece)
        fit_normalisers(model, portion.steps(), self._config.gamma)
        count = self._rate_limiter.owed(new_steps)
        self._rate_limiter = self._rate_limiter.after(new_steps, count)
        if not count:
            return Update(0, {}, self.store.size())
        rows = self.store.draw(count * self._config.batch_size)
        done, errors = self._learn_from(model, update, lambda at: self.store.samples(rows[at.start : at.stop]), count)
        if errors is not None:
            self.store.prioritise(rows, errors)
        return done._replace(replay_size=self.store.size())

    def report(self, update: Update) -> ReplayReport:
        return ReplayReport(int(update.replay_size), int(update.gradient_steps) * self._config.batch_size, 0.0)

    def state(self) -> State:
        saved = {"rows": self.store.state(), "pace": asdict(self._rate_limiter)} if self._replay.save else None
        return {**super().state(), "replay": saved}

    def load(self, state: State) -> None:
        super().load(state)
        if (saved := state["replay"]) and self.store.load(saved["rows"]):
            self._rate_limiter = RateLimiter(**saved["pace"])


def gather(draws: Sequence[SampleBatch], places: range, device: Device) -> Samples:
    """Gives the replay shards' samples at some of a round's places."""
    rows = [slice(*np.searchsorted(draw.places, (places.start, places.stop))) for draw in draws]

    def join(arrays: Sequence[Array]) -> Array:
        joined = aligned_empty((len(places), *arrays[0].shape[1:]), arrays[0].dtype)
        for draw, some, array in zip(draws, rows, arrays, strict=True):
            joined[draw.places[some] - places.start] = array[some]
        return joined

    parts = [draw.transitions for draw in draws]
    now, later, extras = (
        {name: join([getattr(part, field)[name] for part in parts]) for name in getattr(parts[0], field)}
        for field in ("observations", "next_observations", "extras")
    )
    columns = (join([getattr(part, field) for part in parts]) for field in ("actions", "rewards", "discounts"))
    return Samples(*device.upload((now, *columns, later, join([draw.priorities for draw in draws]), extras)))


def _with_bonuses(batches: Batches, bonuses: Tensor) -> Batches:
    def rewarded(own: Transitions) -> Transitions:
        return own._replace(rewards=own.rewards + bonuses)

    if isinstance(batches, JointTransitions):
        return batches._replace(team=rewarded(batches.team), agents=tuple(map(rewarded, batches.agents)))
    return rewarded(batches)


def _parts(count: int, size: int, features: int) -> Iterator[range]:
    """Splits `count` minibatches' samples. Normalising several at a time is quick, and a few keep the memory small."""
    at_once = size * max(1, _FEATURES_AT_ONCE // (size * features))
    return (range(start, min(start + at_once, count * size)) for start in range(0, count * size, at_once))


def _by_shard(draws: Sequence[SampleBatch], errors: Array) -> Feedback:
    """`errors` are of the round's first places. The learner may have left the last ones unused."""
    used = [np.searchsorted(draw.places, len(errors)) for draw in draws]
    return Feedback(
        [draw.ids[:count].copy() for draw, count in zip(draws, used, strict=True)],
        [errors[draw.places[:count]] for draw, count in zip(draws, used, strict=True)],
    )
