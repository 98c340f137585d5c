"""The learner: it holds the model and the algorithm, and turns each round into the next version of the weights."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trouper.algorithms.configs.off_policy import OffPolicyConfig
from trouper.arrays import State, Tree
from trouper.batches.symmetry import Symmetry
from trouper.devices.base import Device
from trouper.devices.context import UpdateContext
from trouper.devices.opening import open_device
from trouper.devices.team import Link, Team
from trouper.envs.calls import EnvCall
from trouper.envs.faults import failing_the_run
from trouper.errors import RunError
from trouper.experience import Episodes, Fragment, Kept, Part, Report, Totals, Upcoming, add_totals
from trouper.learner.algorithm_state import AlgorithmState
from trouper.learner.average_policy import DistilledAverage
from trouper.learner.intake import Intake
from trouper.learner.models import AnyModel, central_of, new_trained_model, parts_of, take_earlier_weights
from trouper.learner.plan import LearnerPlan
from trouper.learner.probes import new_probes
from trouper.learner.replay_sources import DeviceReplaySource, ReplayServiceSource
from trouper.learner.rnd import Rnd
from trouper.learner.sources import RolloutSource, Source, Update
from trouper.learner.team_member import TeamMember
from trouper.machine import keep_freed_memory, use_one_thread
from trouper.networks.actor_critic import ActorCritic
from trouper.networks.teacher import Teacher
from trouper.randomness import GlobalGenerators, derive_seed
from trouper.replay.messages import Feedback, FromReplay
from trouper.rollout.actor import Actor
from trouper.weights import Probe, Weights


class Learner(TeamMember):
    """One of a job's learners, which all hold the same model. That is made on the CPU, so every device starts alike."""

    def __init__(self, plan: LearnerPlan) -> None:
        keep_freed_memory()
        use_one_thread()
        super().__init__(plan)
        self._device, setup = open_device(plan.device), plan.setup
        self._source = _new_source(plan, self._device)
        self._team = Team(plan.rank, plan.learners, self._source.weight)
        self._context = UpdateContext(self._device, self._team, plan.total_steps, setup.model_config.kernels)
        self.residents = Actor(setup, keep_tensors=True)  # the shards that live in this process
        self._intake = Intake(plan, self._device, self._source.leaves)
        with (
            self._context.active(),
            GlobalGenerators(setup.seed, "network").active(),
            self._device.seeded(derive_seed(setup.seed, "globals", "network")),
        ):
            self.model = new_trained_model(plan).to(self._device.place)
            self.algorithm = new_algorithm(plan, self.model)
            if plan.rnd:
                self._source.rnd = Rnd(central_of(self.model), plan.rnd, plan.algorithm.config().gamma)
            if plan.keeps_average:
                assert isinstance(self.model, ActorCritic)
                self._source.average = DistilledAverage(self.model)
        self._algorithm_state = AlgorithmState(self.algorithm, self.model, self._device)
        self._tensors = self._named_tensors()
        # An encoder may hold infinities on purpose, as an attention mask does.
        self._finite = [name for name, array in self._arrays().items() if np.isfinite(array).all()]
        self._own_code = plan.own_code
        self._probes: dict[str, Probe] = {}
        self._round_steps = 0  # of the envs, where its own steps are only some agents' moves
        self._version = self._env_steps = 0

    def use(self, link: Link) -> None:
        self._team.link = link

    def seek(self, version: int, env_steps: int, round_steps: int) -> None:
        """Tells one of several policies where the run stands, since its schedules and its pace follow the whole run."""
        self._version, self._env_steps, self._round_steps = version, env_steps, round_steps

    def keep(self, index: int, weights: Weights, learned: int, calls: Sequence[EnvCall]) -> tuple[Kept, None]:
        """Does what `Actor.deliver` does, for a resident shard, whose fragment and snapshots stay here."""
        self.residents.lent = self._tensors if weights.version == self._version else None
        fragment = self.residents.collect(index, learned, weights, calls)
        assert isinstance(fragment, Fragment)
        return self._intake.stage(fragment), None

    def call_residents(self, method: Callable[..., Any], *args: Any) -> Any:
        """Calls a method of the `Actor` that has the resident shards."""
        return method(self.residents, *args)

    def learn(self, upcoming: Sequence[Upcoming], *given: Part | FromReplay) -> tuple[Report, Weights]:
        """Learns from a round's fragments. A GPU uploads the `upcoming` ones of the next round meanwhile."""
        started, plan = time.perf_counter(), self._plan
        with self._computing():
            portion = self._intake.take([own for own in given if isinstance(own, Part)])
            env_steps = int(self._team.sum(torch.tensor([sum(fragment.steps for fragment in portion.counted)])))
            update = Update(0, {})
            if env_steps or plan.has_dataset:
                from_replay = [own for own in given if isinstance(own, FromReplay)]
                new_steps = self._round_steps or env_steps
                update = self._source.learn(self.model, self.algorithm.update, portion, new_steps, from_replay)
            if self._own_code:  # which may have replaced tensors, or changed the policy in ways that actors can't see
                self._tensors = self._named_tensors()
                self._probes = new_probes(self.model, self._device, next(iter(portion.counted), None), self._probes)
        self._intake.stage_while_busy(upcoming)
        update, metrics, arrays = self._read(update)
        self._env_steps += env_steps
        self._refuse_non_finite(metrics, arrays)
        lags = [self._version - fragment.version for fragment in portion.counted]
        self._version += 1

        totals: Totals = {name: [value, 1] for name, value in metrics.items() if plan.rank == 0}
        totals["policy_lag"] = [sum(lags), len(lags)]
        for fragment in portion.counted:
            add_totals(totals, fragment.info)
        weights = Weights.pack(self._version, arrays, self._probes)
        return Report(
            env_steps=env_steps,
            updates=int(update.gradient_steps),
            episodes=Episodes.latest([fragment.episodes for fragment in portion.counted]),
            totals=totals,
            most_lag=max(lags, default=0),
            collect_seconds=[(fragment.shard, fragment.seconds) for fragment in portion.counted],
            replay=self._source.report(update),
            learn_seconds=time.perf_counter() - started,
        ), weights

    def feedback(self) -> Feedback | None:
        """Gives the last round's priorities, once."""
        return self._source.feedback()

    def seal_replay(self) -> tuple[Tree | None, int]:
        assert isinstance(self._source, DeviceReplaySource)
        return self._source.store.seal()

    def load_segment(self, segment: Tree) -> None:
        assert isinstance(self._source, DeviceReplaySource)
        self._source.store.load_segment(segment)

    def weights(self) -> Weights:
        return Weights.pack(self._version, self._arrays())

    def average(self) -> Tree:
        """Gives the arrays of the average policy, if it keeps one. Until the policy has moved, they are its own."""
        return (self._source.average.arrays() or self._arrays()) if self._source.average else {}

    def state(self) -> State:
        """Gives everything but the weights."""
        with failing_the_run(self._plan.algorithm.name, lambda: f"step {self._env_steps:,}", "saving its state"):
            state = {"env_steps": self._env_steps, "algorithm": self._algorithm_state.save(), **self._source.state()}
        return state | {name: own.state() for name, own in self._extras().items()}

    def load(self, state: State, weights: Weights) -> list[str]:
        """Gives the reasons why the resume is inexact."""
        with failing_the_run("the checkpoint", lambda: f"step {state['env_steps']:,}", "the algorithm"):
            for start, part in parts_of(self.model).items():
                part.take(weights.part(start).unpack())
            reasons = self._algorithm_state.load(state["algorithm"])
        self._source.load(state)
        for name, own in self._extras().items():
            own.load(state[name], self._device)
        self._version, self._env_steps = weights.version, state["env_steps"]
        return reasons

    def warm_start(self, weights: Weights, algorithm: State | None) -> None:
        """Takes another run's weights, and any networks that its algorithm kept."""
        with failing_the_run("network.init_from", lambda: "loading", "taking its networks"):
            take_earlier_weights(self.model, weights)
            self._algorithm_state.warm_start(algorithm)

    def close(self) -> None:
        self.residents.close()

    @contextmanager
    def _computing(self) -> Iterator[None]:
        """Every learner seeds the global generators alike for each round, so drawing from them is repeatable."""
        seed = self._plan.setup.seed
        with self._context.active(), self._device.computing(), ExitStack() as exits:
            torch.set_num_threads(self._plan.threads)
            exits.callback(torch.set_num_threads, 1)  # what an env that shares this process must see
            if self._own_code:
                exits.enter_context(failing_the_run(self._own_code, lambda: f"step {self._env_steps:,}", "the update"))
                exits.enter_context(GlobalGenerators(seed, "learner", self._version).active())
            exits.enter_context(self._device.seeded(derive_seed(seed, "globals", "learner", self._version)))
            self._context.begin_round(self._env_steps)
            yield

    def _extras(self) -> dict[str, Rnd | DistilledAverage]:
        """Gives what learns beside the algorithm, by its name in a checkpoint."""
        rnd, average = self._source.rnd, self._source.average
        return {name: own for name, own in (("rnd", rnd), ("average", average)) if own}

    def _named_tensors(self) -> dict[str, Tensor]:
        parts = parts_of(self.model).items()
        return {start + name: tensor for start, part in parts for name, tensor in part.state_dict().items()}

    def _arrays(self) -> Tree:
        """They may be views of the model."""
        arrays: Tree = self._device.download(self._tensors)
        return arrays

    def _read(self, update: Update) -> tuple[Update, dict[str, float], Tree]:
        """Gives the update's counts, its metrics' means over the learners, and the model's arrays, after one wait."""
        place, metrics = self._device.place, update.metrics
        tensors = {name: x.float() for name, x in metrics.items() if isinstance(x, Tensor) and x.device == place}
        means: Any = self._team.mean(torch.stack(list(tensors.values()))) if tensors else []
        counts, means, arrays = self._device.download((update._replace(metrics={}), means, self._tensors))
        found = metrics | dict(zip(tensors, means, strict=True))
        return counts, {name: float(value) for name, value in found.items()}, arrays

    def _refuse_non_finite(self, metrics: dict[str, float], arrays: Tree) -> None:
        broken = [name for name, value in metrics.items() if not math.isfinite(value)]
        broken = broken or [name for name in self._finite if not np.isfinite(arrays[name]).all()]
        if broken:
            raise RunError(
                f"non-finite {', '.join(broken)} in the update at step {self._env_steps:,}; "
                "lower algorithm.lr, or bring the env's rewards and observations to a smaller scale"
            )


def new_algorithm(plan: LearnerPlan, model: AnyModel) -> Any:
    helpers: dict[str, Any] = {"teacher": Teacher(plan.teacher, model.device)} if plan.teacher else {}
    if (name := plan.algorithm.config().named_symmetry) and isinstance(model, ActorCritic):
        helpers["symmetry"] = Symmetry(plan.algorithm.code.find(name, ("algorithm", "symmetry")), model)
    return plan.algorithm.build(model, **helpers)


def _new_source(plan: LearnerPlan, device: Device) -> Source:
    config = plan.algorithm.config()
    if not (plan.replay and isinstance(config, OffPolicyConfig)):
        return RolloutSource(config)
    return (DeviceReplaySource if plan.replay.on_device else ReplayServiceSource)(plan, config, device)
