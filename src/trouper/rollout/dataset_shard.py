"""The shard of a job with a dataset. Its first fragments are the dataset's steps, which count as none of the job's."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trouper.arrays import State, Tree
from trouper.datasets.reading import Episode
from trouper.envs.calls import EnvCall
from trouper.errors import JobError, RunError
from trouper.experience import RETURN_TO_GO, TIMESTEP, Episodes, Fragment
from trouper.networks.acting import ActingPolicy
from trouper.rollout.episodes import RunningReturns
from trouper.rollout.setup import Setup, ShardPlan
from trouper.rollout.shard import Shard

_EXTRAS = (RETURN_TO_GO, TIMESTEP)


class DatasetShard:
    """After those, it steps its envs if the job is online. If not, it builds none, and only counts the steps."""

    def __init__(self, live: Shard | None, setup: Setup, plan: ShardPlan, snapshot: State | None) -> None:
        assert plan.dataset
        self._spaces, self._plan, self._split = setup.spaces, plan, plan.dataset
        self._live = live
        self.inexact: str = self._live.inexact if self._live else ""
        self.fragments: int = snapshot["fragments"] if snapshot else 0
        self._rounds: int = snapshot["rounds"] if snapshot else plan.dataset.rounds
        self._returns = RunningReturns(plan.envs, plan.return_gamma, snapshot["running"] if snapshot else None)
        self._open: dict[int, tuple[int, Episode]] = {}  # by env

    def collect(self, policy: ActingPolicy) -> Fragment:
        number, started = self.fragments, time.perf_counter()
        if number < self._rounds:
            fragment = self._recorded(number, policy.version)
        elif self._live:
            collected = self._live.collect(policy)
            assert isinstance(collected, Fragment)
            fragment = collected
        else:
            self._open.clear()
            fragment = replace(self._blank(1, policy.version), steps=self._plan.envs * self._plan.length)
        self.fragments += 1
        return replace(fragment, number=number, seconds=time.perf_counter() - started)

    @property
    def copies(self) -> Sequence[Any]:
        return self._live.copies if self._live else ()

    def call(self, call: EnvCall) -> None:
        if self._live:
            self._live.call(call)

    def snapshot(self) -> State:
        live = self._live.snapshot() if self._live else None
        return {"fragments": self.fragments, "rounds": self._rounds, "running": self._returns.open, "live": live}

    def why_inexact(self) -> str:
        return self._live.why_inexact() if self._live else ""

    def close(self) -> None:
        if self._live:
            self._live.close()

    def _recorded(self, number: int, version: int) -> Fragment:
        split, fragment = self._split, self._blank(self._split.length, version)
        finals: dict[tuple[int, int], Tree] = {}
        clip, extras = self._plan.reward_clip, {name: np.zeros_like(fragment.rewards) for name in _EXTRAS}
        for env, stretch in enumerate(split.stretches):
            steps, at = stretch[number * split.length : (number + 1) * split.length], 0
            while at < len(steps):
                index = int(np.searchsorted(split.starts, steps[at], "right")) - 1
                episode, first = self._episode(env, index), steps[at] - int(split.starts[index])
                count = min(len(steps) - at, len(episode.rewards) - first)
                here, there = (slice(at, at + count), env), slice(first, first + count)
                for name, values in episode.observations.items():
                    fragment.observations[name][at : at + count + 1, env] = values[first : first + count + 1]
                fragment.actions[here], fragment.rewards[here] = episode.actions[there], episode.rewards[there]
                fragment.valid[here], fragment.terminated[here] = True, episode.terminated[there]
                remaining = episode.rewards[first:].clip(-clip, clip) if clip else episode.rewards[first:]
                extras[RETURN_TO_GO][here] = np.cumsum(remaining[::-1], dtype=np.float64)[::-1][:count]
                extras[TIMESTEP][here] = range(first, first + count)
                at += count
                if there.stop == len(episode.rewards) or steps[at - 1] == stretch[-1]:
                    fragment.truncated[at - 1, env] = True
                for t in np.flatnonzero(fragment.terminated[here] | fragment.truncated[here]).tolist():
                    finals[at - count + t, env] = {n: v[first + t + 1, None] for n, v in episode.observations.items()}
        if clip:
            fragment.rewards.clip(-clip, clip, out=fragment.rewards)
        endings = [fragment.final_observations, *(finals[place] for place in sorted(finals))]
        return replace(
            fragment,
            running_returns=self._returns.add(fragment.rewards, fragment.terminated | fragment.truncated),
            final_observations={name: np.concatenate([own[name] for own in endings]) for name in endings[0]},
            extras=extras,
        )

    def _episode(self, env: int, index: int) -> Episode:
        if env not in self._open or self._open[env][0] != index:
            dataset, within = self._split.episodes[index]
            try:
                self._open[env] = index, self._split.datasets[dataset].episode(int(within), self._spaces)
            except JobError as error:
                raise RunError(str(error)) from None
        return self._open[env][1]

    def _blank(self, length: int, version: int) -> Fragment:
        """None of its steps is valid."""
        shape, action = (length, self._plan.envs), self._spaces.action
        terminated, truncated, valid = np.zeros((3, *shape), bool)
        discrete = action.kind == "discrete"
        return Fragment(
            shard=self._plan.index,
            number=0,
            version=version,
            observations={n: np.zeros_like(v) for n, v in self._spaces.allocate(length + 1, shape[1]).items()},
            actions=np.zeros(shape, np.int64) if discrete else np.zeros((*shape, self._spaces.columns), np.float32),
            log_probs=np.zeros(shape, np.float32),
            rewards=np.zeros(shape, np.float32),
            terminated=terminated,
            truncated=truncated,
            valid=valid,
            steps=0,
            running_returns=np.zeros((0 if self._plan.return_gamma is None else length, shape[1])),
            memory=np.zeros((shape[1], 0), np.float32),
            final_observations=self._spaces.allocate(0),
            episodes=Episodes.latest([]),
            info={},
            seconds=0.0,
        )
