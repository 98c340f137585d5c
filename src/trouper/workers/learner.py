"""What every learner does in a round, whichever data it learns from."""

import math
import pkgutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from trouper.algorithms.base import Algorithm, Round, Update
from trouper.algorithms.batch import Batch
from trouper.arrays import State, Tree, on_host
from trouper.devices.team import Distributed, Link, Place, Team
from trouper.envs.faults import failing_the_run
from trouper.errors import RunError
from trouper.experience import Episodes, Fragment, Kept, Report, Totals, Upcoming, add_totals
from trouper.machine import keep_freed_memory, use_one_thread
from trouper.networks.blueprint import Blueprint
from trouper.networks.model import Model
from trouper.randomness import GlobalGenerators, derive_seed
from trouper.weights import Weights
from trouper.workers.actor import Actor
from trouper.workers.intake import Intake, Part, Portion
from trouper.workers.setup import LearnerPlan

M = TypeVar("M", bound=Model)
A = TypeVar("A", bound=Algorithm)


class Member(ABC):
    """One of a job's learners, as the runner joins it to the others."""

    def __init__(self, plan: LearnerPlan) -> None:
        self._plan = plan

    @abstractmethod
    def use(self, link: Link) -> None: ...

    @abstractmethod
    def weights(self) -> Weights: ...

    def listen(self, address: str, folder: str | None) -> Place | None:
        """The first step of joining learners in other processes. The first learner says where to `meet`."""
        self._link = Distributed(self._plan.rank, self._plan.learners, address, folder)
        self.use(self._link)
        return self._link.host_meeting() if self._plan.rank == 0 else None

    def meet(self, place: Place) -> None:
        self._link.meet(place, cuda=self._plan.device.name == "cuda")

    def digest(self) -> str:
        return self.weights().sha256()


class Learner(Member, Generic[M, A]):
    """One of a team, whose members all hold the same model. It is made on the CPU, so every device starts alike."""

    def __init__(
        self,
        build_model: Callable[[Blueprint], M],
        plan: LearnerPlan,
        weight: float | None = None,
        leaves: Collection[str] | None = None,
    ) -> None:
        """`weight` is as in `Team`, and `leaves` as in `Intake`."""
        keep_freed_memory()
        use_one_thread()
        super().__init__(plan)
        self._device, setup = plan.device.open(), plan.setup
        self.team = Team(plan.rank, plan.learners, weight)
        self.residents = Actor(setup, keep_tensors=True)  # the shards that live in this process
        self._intake = Intake(plan, self._device, leaves)
        build_algorithm = pkgutil.resolve_name(plan.algorithm.implementation)
        with (
            GlobalGenerators(setup.seed, "network").active(),
            self._device.seeded(derive_seed(setup.seed, "globals", "network")),
        ):
            self._model = build_model(setup.blueprint).to(self._device.place)
            self._algorithm: A = build_algorithm(self._model, plan.algorithm, self._device, self.team)
        self._tensors = dict(self._model.state_dict())
        # An encoder may hold infinities on purpose, as an attention mask does.
        self._finite = [name for name, array in self._arrays().items() if np.isfinite(array).all()]
        names = (plan.algorithm.name, setup.blueprint.network.encoder)
        self._own_code = " with ".join(name for name in names if ":" in name)
        self._version = self._env_steps = 0

    def use(self, link: Link) -> None:
        self.team.link = link

    def seek(self, version: int, env_steps: int) -> None:
        """For a policy among several, whose schedules follow the whole run."""
        self._version, self._env_steps = version, env_steps

    def deliver(self, index: int, weights: Weights, learned: int) -> tuple[Kept, None]:
        """`Actor.deliver` for a resident shard, whose fragment and snapshots stay here."""
        fragment = self.residents.collect(index, learned, weights)
        assert isinstance(fragment, Fragment)
        return self._intake.stage(fragment), None

    def weights(self) -> Weights:
        return Weights.pack(self._version, self._arrays())

    def state(self) -> State:
        """Everything but the weights."""
        return {"env_steps": self._env_steps, "algorithm": self._algorithm.state()}

    def load(self, state: State, weights: Weights) -> None:
        with failing_the_run("the checkpoint", lambda: f"step {state['env_steps']:,}", "the algorithm"):
            self._model.take(weights.unpack())
            self._algorithm.load(state["algorithm"])
        self._version, self._env_steps = weights.version, state["env_steps"]

    def warm_start(self, weights: Weights, algorithm: State | None) -> None:
        """Takes another run's weights, and any networks that its algorithm kept."""
        own = self._arrays()
        # The two runs may scale their rewards in different ways.
        arrays = {name: array for name, array in own.items() if name.startswith("reward_size.")}
        arrays |= {n: array for n, array in weights.unpack().items() if n in own or not n.startswith("reward_size.")}
        if self._model.blueprint.normalize.rewards is not True:
            arrays |= {name: array for name, array in own.items() if name.startswith("return_moments.")}
        with failing_the_run("network.init_from", lambda: "loading"):
            self._model.take(arrays)
        if algorithm:  # It may be another, which lacks some of this one's networks.
            self._algorithm.load(self._algorithm.state() | algorithm)

    def close(self) -> None:
        self.residents.close()

    def _run_round(
        self, parts: Sequence[Part], upcoming: Sequence[Upcoming], learn: Callable[[Portion, Round, int], Update]
    ) -> tuple[Report, Weights]:
        """Makes the next version of the weights. `learn` is also given the number of new env steps, if any."""
        started, plan, device = time.perf_counter(), self._plan, self._device
        with self._computing():
            portion = self._intake.take(parts)
            env_steps = int(self.team.sum(torch.tensor([sum(fragment.steps for fragment in portion.counted)])))
            generator = device.generator(derive_seed(plan.setup.seed, "minibatches", self._version))
            now = Round(self._env_steps, plan.total_steps, device, generator, portion.envs, portion.all_envs)
            update = learn(portion, now, env_steps) if env_steps or plan.has_dataset else Update(0, {})
        self._intake.stage_while_busy(upcoming)
        metrics, arrays = self._read(update.metrics), self._arrays()
        self._env_steps += env_steps
        self._refuse_non_finite(metrics, arrays)
        lags = [self._version - fragment.version for fragment in portion.counted]
        self._version += 1

        totals: Totals = {name: [value, 1] for name, value in metrics.items() if plan.rank == 0}
        totals["policy_lag"] = [sum(lags), len(lags)]
        for fragment in portion.counted:
            add_totals(totals, fragment.info)
        weights = Weights.pack(self._version, arrays)
        return Report(
            env_steps=env_steps,
            updates=int(update.gradient_steps),
            episodes=Episodes.latest([fragment.episodes for fragment in portion.counted]),
            totals=totals,
            most_lag=max(lags, default=0),
            collect_seconds=[(fragment.shard, fragment.seconds) for fragment in portion.counted],
            learn_seconds=time.perf_counter() - started,
        ), weights

    @contextmanager
    def _computing(self) -> Iterator[None]:
        """The user's code may draw from the global generators, replace tensors, or fail."""
        seed = self._plan.setup.seed
        with self._device.computing(), ExitStack() as exits:
            torch.set_num_threads(self._plan.threads)
            exits.callback(torch.set_num_threads, 1)  # what an env that shares this process must see
            if self._own_code:
                exits.enter_context(failing_the_run(self._own_code, lambda: f"step {self._env_steps:,}", "the update"))
            if self._own_code and self.team.size == 1:  # Only an algorithm may draw, and that has no team.
                exits.enter_context(GlobalGenerators(seed, "learner", self._version).active())
                exits.enter_context(self._device.seeded(derive_seed(seed, "globals", "learner", self._version)))
            yield
        if self._own_code:
            self._tensors = dict(self._model.state_dict())

    def _arrays(self) -> Tree:
        """They may be views of the model."""
        return {name: x.numpy() if x.is_cpu else on_host(x) for name, x in self._tensors.items()}

    def _read(self, metrics: dict[str, Tensor | float]) -> dict[str, float]:
        """The team's means, in one transfer."""
        tensors = {name: value.float() for name, value in metrics.items() if isinstance(value, Tensor)}
        means = self.team.mean(torch.stack(list(tensors.values()))).cpu().tolist() if tensors else []
        return {name: float(value) for name, value in (metrics | dict(zip(tensors, means, strict=True))).items()}

    def _fit_reward_scale(self, batch: Batch) -> None:
        if self._model.blueprint.normalize.rewards is True:
            self._model.return_moments.update(batch.running_returns.flatten(), batch.valid.flatten(), self.team)

    def _fit_observations(self, batch: Batch) -> None:
        acted_on = {name: values[:-1] for name, values in batch.observations.items()}
        self._model.fit_observations(acted_on, batch.valid.flatten(), self.team)

    def _refuse_non_finite(self, metrics: dict[str, float], arrays: Tree) -> None:
        broken = [name for name, value in metrics.items() if not math.isfinite(value)]
        broken = broken or [name for name in self._finite if not np.isfinite(arrays[name]).all()]
        if broken:
            raise RunError(
                f"non-finite {', '.join(broken)} in the update at step {self._env_steps:,}; "
                "lower algorithm.lr, or bring the env's rewards and observations to a smaller scale"
            )
