"""Measures what a callback costs, what `act_batch` saves, and what the curriculum learns.

Usage: python benchmarks/callbacks.py [idle] [batch] [curriculum]
"""

import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import trouper
from trouper.callbacks import Run
from trouper.training.callback_runner import CallbackRunner

EXAMPLE = Path(__file__).absolute().parents[1] / "examples/callbacks/job.yaml"
PAIRS, OBSERVATIONS = 15, 1024


class Idle:
    def on_round(self, run: Run) -> None:
        pass


class IdleWithState(Idle):
    def state_dict(self) -> dict[str, int]:
        return {"level": 0}

    def load_state_dict(self, state: dict[str, int]) -> None:
        pass


def train(job: Any, callbacks: list[Any] | None = None, **overrides: Any) -> trouper.Result:
    out = Path(tempfile.mkdtemp(dir="."), "run")
    return trouper.train(job, out, callbacks=callbacks, overrides=overrides, progress=False)


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def idle() -> None:
    """Whole runs differ by more than a callback costs, so it also times the runner's own calls for the callbacks."""
    spent, after_round = [], CallbackRunner.after_round
    CallbackRunner.after_round = lambda *args: spent.append(seconds_of(lambda: after_round(*args)))
    job = {"env": "CartPole-v1", "steps": 200_000, "resources": {"actors": 0}}
    train(job)
    for kind in (Idle, IdleWithState):
        ratios, shares = [], []
        for pair in range(PAIRS):
            results = {}
            for has_callback in (pair % 2 == 0, pair % 2 == 1):
                spent.clear()
                results[has_callback] = result = train(job, [kind()] * has_callback)
                shares += [sum(spent) / result.seconds] * has_callback
            ratios.append(results[False].steps_per_second / results[True].steps_per_second)
        low, middle, high = np.quantile(ratios, [0.25, 0.5, 0.75])
        print(
            f"{kind.__name__}: a run takes {middle:.3f} times as long (quartiles {low:.3f} and {high:.3f}), "
            f"and {median(shares):.2%} of it is spent on the callback"
        )


def batch() -> None:
    jobs = {
        "PPO, CartPole": {"env": "CartPole-v1"},
        "PPO with an LSTM, CartPole": {"env": "CartPole-v1", "network": {"memory": "lstm"}},
        "SAC, Pendulum": {"env": "Pendulum-v1", "algorithm": "sac"},
    }
    for name, job in jobs.items():
        policy = trouper.load_policy(train(job, steps=2000, **{"resources.actors": 0}))
        print(f"{name}: act_batch is {speed_up(policy):.0f} times as fast as a loop over act")


def speed_up(policy: trouper.Policy) -> float:
    shape = (OBSERVATIONS, *policy.saved.spaces.leaves[0].shape)
    observations = np.random.default_rng(0).normal(size=shape).astype(np.float32)

    def loop() -> None:
        for observation in observations:
            policy.act(observation)

    return median(seconds_of(loop) / seconds_of(lambda: policy.act_batch(observations)) for _ in range(PAIRS))


def curriculum() -> None:
    for name, keys in (("with the curriculum", {}), ("without", {"callbacks": []})):
        results = [trouper.train(EXAMPLE, f"{name}-{seed}", overrides={"seed": seed, **keys}) for seed in (1, 2, 3)]
        print(f"{name}: eval_return {', '.join(f'{result.eval_return:.2f}' for result in results)}")


def main() -> None:
    parts = {part.__name__: part for part in (idle, batch, curriculum)}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name in sys.argv[1:] or parts:
            parts[name]()


if __name__ == "__main__":
    main()
