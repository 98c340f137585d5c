"""Tensor envs with several agents, who all act at every step. Each step is copied to the host once, for the logs."""

from collections.abc import Mapping, Sequence
from typing import Any
from zlib import crc32

import numpy as np
import torch
from gymnasium.vector import AutoresetMode

from trouper.agents import Agents
from trouper.arrays import Array, State, mapped, on_host
from trouper.devices.base import Device
from trouper.envs import forms
from trouper.envs.action_log import ActionLog
from trouper.envs.batch import Rebuild, unpack_reset, unpack_step
from trouper.envs.calls import EnvCall, PastCall, PastCalls
from trouper.envs.describe import describe
from trouper.envs.games.base import Actions, Games, Hall, Turn
from trouper.envs.replaying import replayed
from trouper.envs.tensor import protocol
from trouper.randomness import derive_seed
from trouper.spaces import Mismatch


def describe_agents(env: Any) -> Agents:
    names, seen, done = (
        forms.attribute(env, name) for name in ("possible_agents", "single_observation_space", "single_action_space")
    )
    if protocol.reset_mode(env) is not AutoresetMode.DISABLED:
        raise Mismatch("a tensor env with several agents must leave resets to its shard, with autoreset_mode DISABLED")
    return Agents(names=tuple(names), spaces=tuple(describe(seen[name], done[name], masked=False) for name in names))


class TensorGames(Games):
    """Without a `state_dict`, they are rebuilt from the last time that all of them started together."""

    def __init__(self, env: Any, hall: Hall, device: Device) -> None:
        super().__init__(hall)
        self._env, self._device, self._has_state = env, device, hasattr(type(env), "load_state_dict")
        self._logs = {kind: ActionLog() for kind in self._observations}
        self._seed = self._age = 0
        self.copies = [env]
        self.acting[:] = True

    @torch.no_grad()
    def start(self, envs: Array) -> None:
        if len(envs) == self.size:
            self._begin(self._new_seed())
        else:
            self._start_some(envs)

    @torch.no_grad()
    def step(self, actions: Actions) -> Turn:
        for kind, log in () if self._has_state else self._logs.items():
            log.append(actions[kind], needed=self._age if self._age <= log.limit else 0)
        agents, turn = self.agents, self._blank_turn()
        given = {
            name: spaces.action.to_env(actions[kind][a :: self.count])
            for a, (name, spaces, kind) in enumerate(zip(agents.names, agents.spaces, agents.kinds, strict=True))
        }
        self._age += 1
        with self._device.seeded(derive_seed(self._seed, "step", self._age)):
            observations, rewards, terminated, truncated, info = unpack_step(
                self._env.step(mapped(torch.clone, self._device.upload(given)))
            )
        if not isinstance(rewards, Mapping):
            raise Mismatch("step() must give its rewards as a dict, by agent")
        outcome = [rewards[name] for name in agents.names], terminated, truncated, info if self._meter else {}
        observations, (each, terminated, truncated, info) = self._device.download((dict(observations), outcome))
        turn.rewards[:] = np.stack(each, 1).reshape(turn.rewards.shape)
        turn.terminated[:], turn.truncated[:] = terminated.reshape(-1, 1), truncated.reshape(-1, 1)
        turn.over[:] = turn.terminated[:, 0] | turn.truncated[:, 0]
        if self._meter:
            self._meter.add_batch(info, self.counted, turn.over)
        self._observe(observations)
        return turn

    @torch.no_grad()
    def call(self, call: EnvCall) -> None:
        super().call(call)

    def snapshot(self) -> State:
        return {
            "seeds": dict(self._seeds.bit_generator.state),
            "seed": self._seed,
            "age": self._age,
            "env": mapped(torch.clone, dict(self._env.state_dict())) if self._has_state else None,
            "observations": mapped(np.copy, list(self._observations.values())) if self._has_state else self._checksum(),
            "actions": [log.latest(self._age * self._is_replayable()) for log in self._logs.values()],
        }

    def _is_replayable(self) -> bool:
        return all(self._age <= log.limit for log in self._logs.values())

    def why_inexact(self) -> str:
        is_exact = self._has_state or self._is_replayable()
        return "" if is_exact else "the env has no state_dict, and has taken too many steps to replay"

    @torch.no_grad()
    def restore(self, snapshot: State, calls: Sequence[PastCall] = ()) -> Rebuild:
        self._seeds.bit_generator.state = snapshot["seeds"]
        problem, past = "", PastCalls(self._env, calls)
        if self._has_state:
            self._begin(snapshot["seed"])
            past.make()
            self._env.load_state_dict(self._device.restore(snapshot["env"]))
            self._age = snapshot["age"]
            self._observations = dict(zip(self._observations, mapped(np.array, snapshot["observations"]), strict=True))
        elif problem := self._replay(snapshot, past):
            past.make()
            self._begin(self._new_seed())
        return Rebuild(np.full(self.size, bool(problem)), problem)

    def close(self) -> None:
        forms.close(self._env)

    def render(self) -> tuple[Any, dict[str, Any]]:
        return (forms.attribute(self._env, "render") or tuple)(), dict(forms.attribute(self._env, "metadata") or {})

    def _replay(self, snapshot: State, calls: PastCalls) -> str:
        if snapshot["age"] > len(snapshot["actions"][0]):
            return f"the env has no state_dict, and had taken {snapshot['age']:,} steps, which is too many to replay"

        def arrives() -> bool:
            for rows in zip(*snapshot["actions"], strict=True):
                calls.make(snapshot["age"] - self._age)
                if (over := self.step(dict(zip(self._logs, rows, strict=True))).over).any():
                    self._start_some(np.flatnonzero(over))
            return bool(self._checksum() == snapshot["observations"])

        calls.make(snapshot["age"] + 1)
        meter, self._meter = self._meter, None
        problem, self._meter = replayed(lambda: self._begin(snapshot["seed"]), arrives), meter
        return problem

    def _begin(self, seed: int) -> None:
        self._seed, self._age = seed, 0
        with self._device.seeded(seed):
            self._observe(protocol.reset(self._env, seed)[0])

    def _start_some(self, envs: Array) -> None:
        mask = np.zeros(self.size, bool)
        mask[envs] = True
        with self._device.seeded(derive_seed(self._seed, "reset", self._age)):
            self._observe(unpack_reset(self._env.reset(options={"reset_mask": self._device.restore(mask)}))[0])

    def _observe(self, observations: Any) -> None:
        for a, (name, spaces) in enumerate(zip(self.agents.names, self.agents.spaces, strict=True)):
            own, rows = on_host(observations[name]), self._observations[self.agents.kinds[a]]
            for leaf in spaces.leaves:
                rows[leaf.name][a :: self.count] = leaf.read(own, {}, (self.size,))

    def _checksum(self) -> int:
        return sum(crc32(values.data) for rows in self._observations.values() for values in rows.values())
