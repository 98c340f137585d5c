"""A shard of tensor envs. Its whole rollout stays on its device, and is one graph where the env allows."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trouper.arrays import Array, State, on_host
from trouper.devices.opening import open_device
from trouper.devices.tensors import LARGE_BYTES
from trouper.envs.action_log import MOST_BYTES, MOST_STEPS
from trouper.envs.batch import SEED_LIMIT, Outcome, check_step
from trouper.envs.calls import EnvCall, make_call
from trouper.envs.faults import blaming_a_shard
from trouper.envs.quirks import refuse_unforeseen
from trouper.envs.replaying import replayed
from trouper.envs.tensor import meter
from trouper.envs.tensor.driver import Moment, TensorEnvs, Tensors
from trouper.experience import MEMORY, Fragment
from trouper.machine import use_one_thread
from trouper.networks.acting import ActingPolicy
from trouper.networks.tensor_head import TensorHead
from trouper.networks.torch_policy import TorchPolicy
from trouper.randomness import GlobalGenerators, derive_seed
from trouper.rollout.correlated_noise import correlated_normals
from trouper.rollout.setup import Setup, ShardPlan
from trouper.rollout.tensor_rollouts import PARTIAL, Steps, final_observations, joined, stacked, summarise
from trouper.spaces import MASK

_PARTS = 16  # of a large fragment, since a graph keeps its results in memory of its own
_TOO_MANY_STEPS = "the env has no state_dict, and had taken too many steps to replay"


class _Carry(NamedTuple):
    """What one fragment hands to the next. It is replaced, never changed."""

    now: Moment
    memory: Tensor
    sums: Tensor  # [3, B]: each open episode's return, length and discounted return


_Launch = Callable[[_Carry, Tensor], tuple[Steps, list[meter.Readings], _Carry]]


class TensorShard:
    """It seeds torch's global generators for each fragment, so an env that draws from them has no state to save."""

    _carry: _Carry

    def __init__(self, setup: Setup, plan: ShardPlan, snapshot: State | None = None) -> None:
        use_one_thread()
        self._setup, self._plan, self._device = setup, plan, open_device(plan.source.device)
        self._globals = GlobalGenerators(setup.seed, "shard", plan.index)
        self.fragments: int = snapshot["fragments"] if snapshot else 0
        self._step = self.fragments * plan.length
        self.inexact = ""
        self._last_normals: Array | None = snapshot.get("normals") if snapshot else None
        self._staggers: bool = snapshot.get("staggers", False) if snapshot else True
        self._past_calls = deque(plan.calls)
        with self._blame():
            self._envs = TensorEnvs(
                plan.source.tensor_env(plan.envs, setup.seed, plan.index), setup.spaces, self._device
            )
            self._envs.has_state &= plan.source.has_whole_state
            if snapshot is None:
                self._begin(0)
            else:
                self._restore(snapshot)
        self._launch: _Launch | None = None

    def collect(self, policy: ActingPolicy) -> Fragment:
        """Its arrays are tensors. `policy` must be the same object each time, since a graph holds its addresses."""
        assert isinstance(policy, TorchPolicy)
        started, plan, carry = time.perf_counter(), self._plan, self._carry
        self._model, self._head = policy.model, TensorHead(policy.model, self._device, plan.epsilon_power)
        if policy.model.memory and not carry.memory.shape[1]:
            carry = carry._replace(memory=carry.memory.new_zeros(plan.envs, policy.model.memory.width))
        generator = self._device.generator(derive_seed(self._setup.seed, "actions", plan.index, self.fragments))
        noise = self._head.noise(generator, plan.length, plan.envs)
        if plan.correlation_in(self.fragments):
            normals = correlated_normals(self._setup, plan, self.fragments, self._last_normals)
            self._head.put_normals(noise, normals)
            self._last_normals = normals[-1].copy()
        with self._blame():
            with self._stepping("steps", self.fragments):
                self._launch, readings = self._launch or self._new_launch(policy), list[meter.Readings]()
                steps = joined(self._parts(self._launch, carry, noise, readings), plan.length)
            refuse_unforeseen(self._envs.quirks, plan.source.known_quirks)
            fragment = self._fragment(steps, readings, carry.memory, policy.version, started)
        self.fragments += 1
        self._step = self.fragments * plan.length
        self._remember(steps.actions)
        return fragment

    @property
    def copies(self) -> Sequence[Any]:
        return [self._envs.env]

    def call(self, call: EnvCall) -> None:
        with self._blame():
            self._call(self.fragments, call)
        self._launch = None  # A graph holds the env's Python values as they were at its capture.

    def snapshot(self) -> State:
        """Its tensors are still on the device."""
        with self._blame():
            state = self._envs.state() if self._envs.has_state else None
        (observations, live), memory, sums = self._carry
        return {
            "fragments": self.fragments,
            "carry": [observations, live, memory, sums],
            "globals": self._globals.state(),
            "env": state,
            "normals": self._last_normals,
            "began": self._began,
            "staggers": self._staggers,
            "history": self._history,
        }

    def why_inexact(self) -> str:
        return _TOO_MANY_STEPS if self._history is None and not self._envs.has_state else ""

    def close(self) -> None:
        self._envs.close()

    def _new_launch(self, policy: TorchPolicy) -> _Launch:
        """The graph is the whole rollout if it can be, or else the policy's part of a step."""
        is_whole = self._envs.capturable and policy.can_be_captured
        self._choose = self._device.graphed(self._act) if policy.can_be_captured and not is_whole else self._act
        return self._device.graphed(self._roll_out) if is_whole else self._roll_out

    def _parts(self, launch: _Launch, carry: _Carry, noise: Tensor, readings: list[meter.Readings]) -> Iterator[Steps]:
        """Takes the fragment's steps, and adds to the `readings`."""
        is_large = len(noise) * self._plan.source.copies * self._setup.spaces.observation_bytes >= LARGE_BYTES
        self._carry = carry
        for some in noise.split(math.ceil(len(noise) / _PARTS) if is_large else len(noise)):
            steps, more, self._carry = launch(self._carry, some)
            readings += more
            yield steps
            del steps

    def _call(self, fragment: int, call: EnvCall) -> None:
        with self._stepping("call", fragment):
            make_call(self._envs.env, call)

    def _call_again(self, last_fragment: int) -> None:
        """Makes the past calls that came before this fragment or an earlier one, unless it has."""
        while self._past_calls and self._past_calls[0][0] <= last_fragment:
            self._call(*self._past_calls.popleft())

    def _roll_out(self, carry: _Carry, noise: Tensor) -> tuple[Steps, list[meter.Readings], _Carry]:
        (now, memory, _), plan = carry, self._plan
        moments, steps, scores, actions, readings, memories = [now], [], [], [], [], []
        for row in noise:
            if plan.keeps_memories:
                memories.append(memory)
            action, score, memory = self._choose(now.observations, memory, row)
            self._step += 1
            step, now, info = self._envs.step(moments[-1], action)
            if memory.shape[1]:
                memory = memory.masked_fill((step.terminated | step.truncated | ~moments[-1].live)[:, None], 0)
            moments.append(now)
            steps.append(step)
            scores.append(score)
            actions.append(action)
            readings.append(meter.read(info, plan.info_keys, plan.envs))
        seen = stacked(moments)
        moments.clear()  # before the final observations take as much memory again
        taken, chosen = stacked(steps), torch.stack(actions)
        masks = seen.observations[MASK][:-1].flatten(0, 1) if MASK in seen.observations else None
        log_probs = self._head.log_probs(torch.cat(scores), masks, chosen.flatten(0, 1)).view_as(taken.rewards)
        rewards = taken.rewards.clamp(-plan.reward_clip, plan.reward_clip) if plan.reward_clip else taken.rewards
        goes_on = (~(taken.terminated | taken.truncated)).double()
        sums = torch.stack([taken.rewards, seen.live[:-1].double(), rewards], 1)
        factors = torch.stack([goes_on, goes_on, goes_on * (plan.return_gamma or 0)], 1)
        sums[0].add_(carry.sums)
        for before, factor, row in zip(sums, factors, sums[1:], strict=False):
            row.addcmul_(before, factor)
        after = _Carry(now, memory, sums[-1] * factors[-1])
        extras = {MEMORY: torch.stack(memories)} if memories else {}
        return Steps(seen, taken, chosen, log_probs, rewards.float(), sums, extras), readings, after

    def _act(self, observations: Tensors, memory: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        model = self._model
        with self._device.computing():  # and not around the env, whose physics TF32 would change
            inputs = model.normalize({leaf.name: observations[leaf.name] for leaf in model.spaces.visible})
            features, memory = model.advance(inputs, memory)
            scores = model.policy(features)
        return self._head.sample(scores, observations.get(MASK), noise), scores, memory

    def _fragment(
        self, steps: Steps, readings: list[meter.Readings], memory: Tensor, version: int, started: float
    ) -> Fragment:
        summary = summarise(steps, readings, self._setup.spaces, self._device)
        if not summary.is_sound:
            self._find_fault(steps)
        arrays: dict[str, Any] = {
            "observations": steps.moments.observations,
            "actions": steps.actions,
            "log_probs": steps.log_probs,
            "rewards": steps.rewards,
            "terminated": steps.outcomes.terminated,
            "truncated": steps.outcomes.truncated,
            "valid": steps.moments.live[:-1],
            "running_returns": steps.sums[: 0 if self._plan.return_gamma is None else None, 2].clone(),
            "memory": memory,
            "final_observations": final_observations(steps, summary.endings),
            "extras": steps.extras,
        }
        return Fragment(
            shard=self._plan.index,
            number=self.fragments,
            version=version,
            steps=summary.valid_steps,
            episodes=summary.episodes,
            info=summary.info,
            seconds=time.perf_counter() - started,
            **arrays,
        )

    def _find_fault(self, steps: Steps) -> None:
        """Goes through the fragment on the host, to name the first bad value's env and step."""
        (observations, live), (rewards, terminated, truncated, finals) = on_host((steps.moments, steps.outcomes))
        for t in range(len(live)):
            self._step, outcome = self.fragments * self._plan.length + t, None
            if t:
                ended = terminated[t - 1] | truncated[t - 1]
                ends = {name: values[t - 1][ended] for name, values in finals.items()} if ended.any() else None
                outcome = Outcome(rewards[t - 1], terminated[t - 1], truncated[t - 1], ends)
            check_step(self._setup.spaces, {name: values[t] for name, values in observations.items()}, live[t], outcome)

    def _begin(self, fragment: int) -> None:
        """Starts new episodes, as if before this fragment."""
        with self._stepping("reset", fragment) as seed:
            now = self._envs.reset(seed % SEED_LIMIT)
            sums = now.live.new_zeros(3, self._plan.envs, dtype=torch.float64)
            if self._staggers and (is_partial := self._envs.stagger()) is not None:
                sums[1].masked_fill_(is_partial, PARTIAL)
        self._carry = _Carry(now, now.live.new_zeros(self._plan.envs, 0, dtype=torch.float32), sums)
        self._began = fragment
        self._history: list[Tensor] | None = None if self._envs.has_state else []  # each fragment's actions since

    def _remember(self, actions: Tensor) -> None:
        if self._history is not None:
            count = len(self._history) + 1
            fits = count * len(actions) <= MOST_STEPS and count * actions.nbytes <= MOST_BYTES
            self._history = [*self._history, actions] if fits else None

    def _restore(self, snapshot: State) -> None:
        observations, live, memory, sums = self._device.restore(snapshot["carry"])
        if snapshot["env"] is not None and self._envs.has_state:
            self._begin(snapshot["began"])
            self._call_again(self.fragments)  # for whatever they set that the env's state_dict leaves out
            self._envs.env.load_state_dict(self._device.restore(snapshot["env"]))
        elif snapshot["history"] is None:
            self.inexact = _TOO_MANY_STEPS
        else:
            history = self._device.restore(snapshot["history"])
            self._call_again(snapshot["began"] - 1)
            self.inexact = replayed(
                lambda: self._begin(snapshot["began"]), lambda: self._replays_to(history, observations)
            )
        self._call_again(self.fragments)
        self._globals.load(snapshot["globals"])
        self._carry = _Carry(Moment(observations, live), memory, sums)
        if self.inexact:
            self._begin(self.fragments)

    def _replays_to(self, history: list[Tensor], observations: Tensors) -> bool:
        now = self._carry.now
        for fragment, actions in enumerate(history, self._began):
            self._call_again(fragment)
            with self._stepping("steps", fragment):
                for row in actions:
                    _, now, _ = self._envs.step(now, row)
        self._history = history
        return all(torch.equal(values, observations[name]) for name, values in now.observations.items())

    @contextmanager
    def _stepping(self, purpose: str, fragment: int) -> Iterator[int]:
        seed = derive_seed(self._setup.seed, purpose, self._plan.index, fragment)
        with torch.no_grad(), self._globals.active(), self._device.seeded(seed):
            yield seed

    def _blame(self) -> AbstractContextManager[None]:
        return blaming_a_shard(self._plan.source.settings.name, self._setup.seed, self._plan.index, lambda: self._step)
