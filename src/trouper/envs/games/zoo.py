"""PettingZoo's envs, parallel and turn-based (AEC), stepped one after another."""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from zlib import crc32

import numpy as np

from trouper.agents import STATE, Agents
from trouper.arrays import Array, State
from trouper.envs.action_log import ActionLog
from trouper.envs.batch import Rebuild, unpack_reset, unpack_step
from trouper.envs.describe import describe, describe_state
from trouper.envs.faults import note_episode
from trouper.envs.games.base import Actions, Games, Hall, Turn
from trouper.envs.replaying import replayed
from trouper.errors import JobError
from trouper.extras import import_extra
from trouper.spaces import MASK, MASK_KEY, Mismatch
from trouper.user_code import suggest


def is_zoo_env(env: Any) -> bool:
    zoo = sys.modules.get("pettingzoo")
    return zoo is not None and isinstance(env, zoo.AECEnv | zoo.ParallelEnv)


def maker(name: str) -> Callable[..., Any]:
    """An id's parallel form, where it has one."""
    zoo = importlib.import_module("pettingzoo")
    if name.startswith("mpe/"):
        import_extra("mpe2", "games", name, ("env", "id"))  # which registers them
    if name not in zoo.parallel_registry and name not in zoo.aec_registry:
        known = {*zoo.aec_registry, *zoo.parallel_registry}
        raise JobError(f"PettingZoo has no env {name!r}{suggest(name, known)}", ("env", "id"))
    return partial(zoo.make, "parallel" if name in zoo.parallel_registry else "aec", name)


def _takes_turns(env: Any) -> bool:
    return isinstance(env, sys.modules["pettingzoo"].AECEnv)


def describe_agents(env: Any) -> Agents:
    if not (agents := list(getattr(env, "possible_agents", ()))):
        raise Mismatch("it must list its possible_agents")
    result = env.reset(seed=0)
    infos = env.infos if _takes_turns(env) else unpack_reset(result)[1]
    # An agent that hasn't appeared or had its turn yet is taken to get a mask as the others do.
    info = {key: value for own in infos.values() if isinstance(own, Mapping) for key, value in own.items()}
    spaces = tuple(describe(env.observation_space(agent), env.action_space(agent), info) for agent in agents)
    state = describe_state(space) if (space := getattr(env, f"{STATE}_space", None)) is not None else ()
    return Agents(names=tuple(map(str, agents)), spaces=spaces, state=state)


class ZooGames(Games):
    """Each episode has a seed of its own. That seed and the actions since rebuild it, as in `SerialBatch`."""

    def __init__(self, envs: Sequence[Any], hall: Hall) -> None:
        super().__init__(hall)
        self._envs, self._turns = envs, _takes_turns(envs[0])
        self._ids = list(envs[0].possible_agents)
        self._indices = {agent: index for index, agent in enumerate(self._ids)}
        self._logs = {kind: ActionLog() for kind in self._observations}
        self._episode_seeds, self._ages, self._checksums = ([0] * self.size for _ in range(3))

    def start(self, envs: Array) -> None:
        self._for_each(envs.tolist(), lambda env: self._begin(env, self._new_seed()))

    def step(self, actions: Actions) -> Turn:
        for kind, log in self._logs.items():
            log.append(actions[kind], needed=max(self._ages))
        turn, given = self._blank_turn(), self._for_envs(actions)
        self._for_each(range(self.size), lambda env: self._advance(env, given, turn))
        return turn

    def snapshot(self) -> State:
        limit = min(log.limit for log in self._logs.values())
        steps = max((age for age in self._ages if age <= limit), default=0)
        return {
            "seeds": dict(self._seeds.bit_generator.state),
            "episodes": np.array([self._episode_seeds, self._ages, self._checksums]),
            "actions": [log.latest(steps) for log in self._logs.values()],
        }

    def restore(self, snapshot: State) -> Rebuild:
        self._seeds.bit_generator.state = snapshot["seeds"]
        logged = dict(zip(self._logs, snapshot["actions"], strict=True))
        self._logs = {kind: ActionLog(rows) for kind, rows in logged.items()}
        history = [self._for_envs(dict(zip(logged, rows, strict=True))) for rows in zip(*logged.values(), strict=True)]
        meter, self._meter = self._meter, None
        problems = [self._replay(env, history, *episode) for env, episode in enumerate(snapshot["episodes"].T.tolist())]
        self._meter, restarted = meter, np.array(list(map(bool, problems)))
        self.start(np.flatnonzero(restarted))
        return Rebuild(restarted, max(problems))

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def render(self) -> tuple[Any, dict[str, Any]]:
        return self._envs[0].render(), self._envs[0].metadata

    def _for_each(self, envs: Sequence[int], do: Callable[[int], None]) -> None:
        for env in envs:
            try:
                do(env)
            except BaseException as error:
                note_episode(error, env, self._episode_seeds[env], self._ages[env])
                raise

    def _for_envs(self, actions: Actions) -> list[Sequence[Any]]:
        """For each agent, by lane."""
        by_kind = {kind: self.agents.spaces[kind].action.for_each_env(rows) for kind, rows in actions.items()}
        return [by_kind[kind] for kind in self.agents.kinds]

    def _replay(self, env: int, history: list[list[Sequence[Any]]], seed: int, age: int, checksum: int) -> str:
        if age > len(history):
            return f"an episode was {age:,} steps old, which is too long to replay"

        def arrives() -> bool:
            for given in history[len(history) - age :]:
                self._advance(env, given, self._blank_turn())
            return self._checksums[env] == checksum

        return replayed(lambda: self._begin(env, seed), arrives)

    def _begin(self, i: int, seed: int) -> None:
        self._episode_seeds[i], self._ages[i], self._checksums[i] = seed, 0, 0
        for rows in self._observations.values():  # A central critic sees zeros for an agent that is not there yet.
            for values in rows.values():
                values[i * self.count : (i + 1) * self.count] = 0
        result, turn = self._envs[i].reset(seed=seed), self._blank_turn() if self._turns else None
        if turn:
            self._to_next_turn(i, turn)
        else:
            observations, infos = unpack_reset(result)
            self._observe_all(i, list(self._envs[i].agents), observations, infos)
        if not self.acting[i].any():
            raise Mismatch("no agent can act after reset()")
        self._finish(i)

    def _advance(self, i: int, given: list[Sequence[Any]], turn: Turn) -> None:
        env, first = self._envs[i], i * self.count
        chosen = {self._ids[a]: given[a][first + a] for a in np.flatnonzero(self.acting[i]).tolist()}
        if self._turns:
            env.step(*chosen.values())
            self._to_next_turn(i, turn)
        else:
            self._read_parallel(i, chosen, unpack_step(env.step(chosen)), turn)
        turn.over[i] = not self.acting[i].any()
        self._ages[i] += 1
        self._checksums[i] = crc32(turn.rewards[i].data, self._checksums[i])
        self._finish(i)

    def _to_next_turn(self, i: int, turn: Turn) -> None:
        """`last` gives the reward since an agent last acted. One that is done must step with None."""
        env = self._envs[i]
        self.acting[i] = False
        for _ in range(self.count + 1):
            if not env.agents:
                return
            a, (observation, reward, terminated, truncated, info) = self._index(env.agent_selection), env.last()
            turn.rewards[i, a] += reward
            self._observe(i, a, observation, info, final=terminated or truncated)
            if not (terminated or truncated):
                self.acting[i, a] = True
                for other in env.agents if self._central and not self._states else ():
                    if other != env.agent_selection:
                        self._observe(i, self._index(other), env.observe(other), {}, final=True, counted=False)
                return
            turn.terminated[i, a], turn.truncated[i, a] = terminated, truncated
            env.step(None)
        raise Mismatch("step(None) must remove an agent that is done from env.agents")

    def _read_parallel(self, i: int, chosen: Mapping[Any, Any], result: tuple[Any, ...], turn: Turn) -> None:
        observations, rewards, terminated, truncated, infos = result
        if not all(isinstance(part, Mapping) for part in result):
            raise Mismatch("step() must give five dicts, each by agent")
        for agent, reward in rewards.items():
            turn.rewards[i, self._index(agent)] = np.asarray(reward).item()
        living = [agent for agent in self._envs[i].agents if not (terminated.get(agent) or truncated.get(agent))]
        for agent in (agent for agent in chosen if agent not in living):
            a, cut = self._indices[agent], bool(truncated.get(agent))
            turn.terminated[i, a], turn.truncated[i, a] = bool(terminated.get(agent)) or not cut, cut
            if agent in observations:
                self._observe(i, a, observations[agent], infos.get(agent, {}), final=True)
        self._observe_all(i, living, observations, infos)

    def _observe_all(
        self, i: int, living: list[Any], observations: Mapping[Any, Any], infos: Mapping[Any, Any]
    ) -> None:
        self.acting[i] = False
        for agent in living:
            if agent not in observations:
                raise Mismatch(f"{agent} is in env.agents, but was given no observation")
            self.acting[i, self._index(agent)] = True
            self._observe(i, self._indices[agent], observations[agent], infos.get(agent, {}), final=False)

    def _observe(
        self, i: int, a: int, observation: Any, info: Mapping[str, Any], final: bool, counted: bool = True
    ) -> None:
        """No action follows a `final` observation, so it needs no mask, and a turn-based env may give None for it."""
        if final and observation is None:
            return
        lane, rows = i * self.count + a, self._observations[self.agents.kinds[a]]
        if MASK_KEY in info and MASK not in rows and self.agents.spaces[a].action.sizes:
            raise Mismatch(
                f"{self.agents.names[a]}'s info has an action_mask, but no agent's had one after reset(); "
                "give one there too, or put the masks in the observations"
            )
        for leaf in self.agents.spaces[a].inputs if final else self.agents.spaces[a].leaves:
            try:
                unmasked = leaf.in_info and MASK_KEY not in info  # Only some agents may need one.
                rows[leaf.name][lane] = True if unmasked else leaf.read(observation, info)
            except Mismatch as error:
                raise Mismatch(f"{self.agents.names[a]}'s {error}") from None
            self._checksums[i] = crc32(rows[leaf.name][lane : lane + 1].data, self._checksums[i])
        if self._meter and counted:
            self._meter.add(info, bool(final))

    def _finish(self, i: int) -> None:
        if self._states:
            state = self._envs[i].state()
            for leaf in self.agents.state:
                self._states[leaf.name][i] = leaf.read(state, {})

    def _index(self, agent: Any) -> int:
        if agent not in self._indices:
            raise Mismatch(f"{agent!r} is not among its possible_agents")
        return self._indices[agent]
