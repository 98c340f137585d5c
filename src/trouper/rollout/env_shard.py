"""A shard of envs that have one agent and give NumPy's arrays."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from trouper.arrays import Array, State, Tree
from trouper.envs.batch import ShardBatch
from trouper.envs.calls import EnvCall
from trouper.envs.faults import blaming_a_shard
from trouper.envs.info_meter import InfoMeter
from trouper.envs.quirks import refuse_unforeseen
from trouper.experience import MEMORY, Fragment
from trouper.networks.acting import ActingPolicy
from trouper.networks.heads import Head
from trouper.randomness import GlobalGenerators, stream
from trouper.rollout import opening
from trouper.rollout.correlated_noise import correlated_normals
from trouper.rollout.episodes import EpisodeCounter, RunningReturns
from trouper.rollout.setup import Setup, ShardPlan

PausingRollout = Generator[tuple[Tree, Array | None, bool], tuple[Array, Array], Fragment]
"""It yields the observations, the hidden states or None for blank ones, and whether the step is the fragment's last.

It is sent the policy's scores and next hidden states.
"""


class EnvShard:
    def __init__(self, setup: Setup, plan: ShardPlan, snapshot: State | None = None) -> None:
        self._setup, self._plan = setup, plan
        self._globals = GlobalGenerators(setup.seed, "shard", plan.index)
        self._episodes = EpisodeCounter(plan.envs)
        self._meter = InfoMeter(plan.info_keys)
        self._step: int = snapshot["step"] if snapshot else 0
        self._memory: Array | None = None  # replaced, never changed
        self._last_normals: Array | None = snapshot.get("normals") if snapshot else None
        self._returns = RunningReturns(plan.envs, plan.return_gamma)
        self.inexact = ""  # why a restore may differ from the shard that was saved
        with self._blame():
            if snapshot is None:
                self._envs = opening.started(self._open, lambda envs: envs.reset(), self._globals)
            else:
                self._restore(snapshot)
        self._first_globals = self._globals.state()

    @property
    def fragments(self) -> int:
        """How many it has collected."""
        return self._step // self._plan.length

    def collect(self, policy: ActingPolicy) -> Fragment:
        rollout, blank = self.roll_out(policy.head, policy.version), policy.blank_memory(self._plan.envs)
        with self.stepping():
            observations, memory, _ = next(rollout)
            while True:
                answer = policy.step(observations, blank if memory is None else memory)
                try:
                    observations, memory, _ = rollout.send(answer)
                except StopIteration as end:
                    fragment: Fragment = end.value
                    return fragment

    @contextmanager
    def stepping(self) -> Iterator[None]:
        with self._blame(), self._globals.active():
            yield

    def roll_out(self, head_for: Callable[[float], Head], version: int) -> PausingRollout:
        """Collects a fragment, and pauses for the policy before each step. Resume it only inside `stepping`."""
        started = time.perf_counter()
        envs, spaces, length = self._envs, self._setup.spaces, self._plan.length
        shape, head = (length, envs.size), head_for(self._plan.epsilon_power)
        noise = head.noise(stream(self._setup.seed, "actions", self._plan.index, self.fragments), *shape)
        if self._plan.correlation_in(self.fragments):
            normals = correlated_normals(self._setup, self._plan, self.fragments, self._last_normals)
            head.put_normals(noise, normals)
            self._last_normals = normals[-1].copy()
        observations, scores, chosen, memories = spaces.allocate(length + 1, envs.size), [], [], []
        rewards = np.empty(shape)
        terminated, truncated, valid, continues = np.empty((4, *shape), bool)
        first_memory = memory = self._memory
        finals: list[Tree] = [spaces.allocate(0)]
        envs.check()
        self._record(observations, 0)
        for t in range(length):
            valid[t] = envs.live
            score, next_memory = yield envs.observations, memory, t == length - 1
            if memory is None:
                first_memory = memory = np.zeros_like(next_memory)
            if self._plan.keeps_memories:
                memories.append(memory)
            memory = next_memory
            scores.append(score)
            chosen.append(head.sample(score, noise[t]))
            self._step += 1
            outcome = envs.step(chosen[t])
            envs.check(outcome)
            rewards[t], terminated[t], truncated[t], ended, continues[t] = outcome
            if memory.size:
                memory[terminated[t] | truncated[t] | ~valid[t]] = 0
            if ended:
                finals.append(ended)
            self._record(observations, t + 1)
        refuse_unforeseen(envs.quirks, self._plan.source.known_quirks)
        assert first_memory is not None
        actions, self._memory, clip = np.array(chosen), memory, self._plan.reward_clip
        clipped = (rewards.clip(-clip, clip) if clip else rewards).astype(np.float32)
        return Fragment(
            shard=self._plan.index,
            number=self.fragments - 1,
            version=version,
            observations=observations,
            actions=actions,
            log_probs=head.log_probs(np.array(scores), actions),
            rewards=clipped,
            terminated=terminated,
            truncated=truncated,
            valid=valid,
            steps=int(np.count_nonzero(valid)),
            running_returns=self._returns.add(clipped, terminated | truncated),
            memory=first_memory,
            final_observations={name: np.concatenate([rows[name] for rows in finals]) for name in observations},
            episodes=self._episodes.add(rewards, valid, (terminated | truncated) & ~continues),
            info=self._meter.take(),
            seconds=time.perf_counter() - started,
            extras={MEMORY: np.array(memories)} if memories else {},
        )

    @property
    def copies(self) -> Sequence[Any]:
        return self._envs.copies

    def call(self, call: EnvCall) -> None:
        with self.stepping():
            self._envs.call(call)

    def snapshot(self) -> State:
        return {
            "step": self._step,
            "envs": self._envs.snapshot(),
            "episodes": self._episodes.state(),
            "memory": self._memory,
            "normals": self._last_normals,
            "running": self._returns.open,
            "globals": self._globals.state(),
        }

    def why_inexact(self) -> str:
        return opening.global_draws(self._plan.source, self._first_globals, self._globals) or self._envs.why_inexact()

    def close(self) -> None:
        self._envs.close()

    def _record(self, observations: Tree, t: int) -> None:
        for name, values in self._envs.observations.items():
            observations[name][t] = values

    def _open(self) -> ShardBatch:
        plan, seed = self._plan, self._setup.seed
        seeds = stream(seed, "episodes", plan.index)
        return plan.source.open(plan.envs, self._setup.spaces, seeds, self._meter, seed, plan.index)

    def _restore(self, snapshot: State) -> None:
        self._envs, rebuild = opening.rebuilt(
            self._open,
            snapshot["envs"],
            self._globals,
            snapshot["globals"],
            self._plan.source,
            self._plan.past_calls(self._step),
        )
        self._episodes.load(snapshot["episodes"], rebuild.restarted)
        self._returns.open = np.where(rebuild.restarted, 0.0, snapshot["running"])
        if (memory := snapshot.get("memory")) is not None:
            self._memory = np.where(rebuild.restarted[:, None], np.float32(0), memory)
        self.inexact = rebuild.reason

    def _blame(self) -> AbstractContextManager[None]:
        return blaming_a_shard(self._plan.source.settings.name, self._setup.seed, self._plan.index, lambda: self._step)
