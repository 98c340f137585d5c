"""What every learner does in a round, whichever data it learns from."""

import math
import pkgutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Generic, TypeVar

import numpy as np
import torch

from trouper.algorithms.base import Algorithm, Round, Update
from trouper.algorithms.reward_scale import RunningReturns
from trouper.algorithms.settings.base import BaseSettings
from trouper.arrays import State, Tree
from trouper.envs.faults import failing_the_run
from trouper.errors import RunError
from trouper.experience import RECENT_EPISODES, Episodes, Fragment, Report, Totals, add_totals
from trouper.machine import keep_freed_memory, use_one_thread
from trouper.networks.blueprint import Blueprint
from trouper.networks.model import Model
from trouper.networks.tensors import concatenate
from trouper.randomness import GlobalGenerators, stream
from trouper.weights import Weights
from trouper.workers.setup import Setup

M = TypeVar("M", bound=Model)
A = TypeVar("A", bound=Algorithm)


class Learner(Generic[M, A]):
    def __init__(
        self,
        build_model: Callable[[Blueprint], M],
        setup: Setup,
        algorithm: BaseSettings,
        total_steps: int,
        threads: int,
    ) -> None:
        keep_freed_memory()
        use_one_thread()
        self._seed, self._total_steps, self._threads = setup.seed, total_steps, threads
        build_algorithm = pkgutil.resolve_name(algorithm.implementation)
        with GlobalGenerators(setup.seed, "network").active():
            self._model = build_model(setup.blueprint)
            self._algorithm: A = build_algorithm(self._model, algorithm)
        self._arrays = self._views()
        # An encoder may hold infinities on purpose, as an attention mask does.
        self._finite = [name for name, array in self._arrays.items() if np.isfinite(array).all()]
        names = (algorithm.name, setup.blueprint.network.encoder)
        self._own_code = " with ".join(name for name in names if ":" in name)
        self._returns = RunningReturns(algorithm.gamma) if setup.blueprint.normalize.rewards else None
        self._version = self._env_steps = 0

    def weights(self) -> Weights:
        return Weights.pack(self._version, self._arrays)

    def state(self) -> State:
        """Everything but the weights."""
        return {
            "env_steps": self._env_steps,
            "algorithm": self._algorithm.state(),
            "returns": self._returns.state() if self._returns else {},
        }

    def load(self, state: State, weights: Weights) -> None:
        with failing_the_run("the checkpoint", lambda: f"step {state['env_steps']:,}", "the algorithm"):
            self._model.take(weights.unpack())
            self._algorithm.load(state["algorithm"])
        self._version, self._env_steps = weights.version, state["env_steps"]
        if self._returns:
            self._returns.load(state["returns"])

    def warm_start(self, weights: Weights, algorithm: State | None) -> None:
        """Takes another run's weights, and any networks that its algorithm kept."""
        arrays = weights.unpack()
        if not self._returns:  # This run's rewards are not to be scaled.
            arrays |= {name: own for name, own in self._arrays.items() if name.startswith("return_moments.")}
        with failing_the_run("network.init_from", lambda: "loading"):
            self._model.take(arrays)
        if algorithm:
            self._algorithm.load(algorithm)

    def close(self) -> None:
        """It holds nothing but memory."""

    def _run_round(
        self, fragments: Sequence[Fragment], learn: Callable[[Round, int], Update]
    ) -> tuple[Report, Weights]:
        """Makes the next version of the weights. `learn` is also given the number of new env steps, if any."""
        started = time.perf_counter()
        env_steps = sum(int(np.count_nonzero(fragment.valid)) for fragment in fragments)
        now = Round(self._env_steps, self._total_steps, stream(self._seed, "minibatches", self._version))
        torch.set_num_threads(self._threads)
        try:
            with self._running_own_code() if self._own_code else nullcontext():
                update = learn(now, env_steps) if env_steps else Update(0, {})
        finally:
            torch.set_num_threads(1)  # what an env that shares this process must see
        self._env_steps += env_steps
        self._refuse_non_finite(update)
        lags = [self._version - fragment.version for fragment in fragments]
        self._version += 1

        totals: Totals = {name: [value, 1] for name, value in update.metrics.items()}
        totals["policy_lag"] = [sum(lags), len(lags)]
        for fragment in fragments:
            add_totals(totals, fragment.info)
        episodes = Episodes.in_order([fragment.episodes for fragment in fragments])
        weights = self.weights()
        return Report(
            env_steps=env_steps,
            updates=update.gradient_steps,
            episodes=len(episodes.returns),
            recent_returns=episodes.returns[-RECENT_EPISODES:].tolist(),
            recent_lengths=episodes.lengths[-RECENT_EPISODES:].tolist(),
            totals=totals,
            most_lag=max(lags),
            collect_seconds=[(fragment.shard, fragment.seconds) for fragment in fragments],
            learn_seconds=time.perf_counter() - started,
        ), weights

    @contextmanager
    def _running_own_code(self) -> Iterator[None]:
        """The user's code may draw from the global generators, replace tensors, or fail."""
        with (
            failing_the_run(self._own_code, lambda: f"step {self._env_steps:,}", "the update"),
            GlobalGenerators(self._seed, "learner", self._version).active(),
        ):
            yield
        self._arrays = self._views()

    def _views(self) -> Tree:
        return {name: tensor.numpy() for name, tensor in self._model.state_dict().items()}

    def _fit_reward_scale(self, fragments: Sequence[Fragment]) -> None:
        if self._returns:
            valid = concatenate([fragment.valid for fragment in fragments], 1)
            self._model.return_moments.update(torch.tensor(self._returns.advance(fragments)).flatten(), valid.flatten())

    def _refuse_non_finite(self, update: Update) -> None:
        broken = [name for name, value in update.metrics.items() if not math.isfinite(value)]
        broken = broken or [name for name in self._finite if not np.isfinite(self._arrays[name]).all()]
        if broken:
            raise RunError(
                f"non-finite {', '.join(broken)} in the update at step {self._env_steps:,}; "
                "lower algorithm.lr, or bring the env's rewards and observations to a smaller scale"
            )
