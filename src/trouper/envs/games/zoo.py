"""PettingZoo's envs, parallel and turn-based (AEC), stepped one after another."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any
from zlib import crc32

import numpy as np

from trouper.agents import STATE, Agents
from trouper.arrays import Array, State, as_number
from trouper.envs.action_log import ActionLog
from trouper.envs.batch import Rebuild, unpack_reset, unpack_step
from trouper.envs.calls import PastCall, PastCalls
from trouper.envs.describe import describe, describe_state
from trouper.envs.faults import note_episode
from trouper.envs.forms import Form, form_of, mask_method
from trouper.envs.games.base import Actions, Games, Hall, Turn
from trouper.envs.history import Histories
from trouper.envs.quirks import CUT_RESPAWN, GIVES_MASKS, LATE_MASK, LATE_REWARD, PAYS_AFTER_THE_END, RESPAWNS_WHEN_CUT
from trouper.envs.state.keeper import StateKeeper
from trouper.errors import JobError
from trouper.extras import import_extra
from trouper.hints import suggest
from trouper.spaces import MASK_KEY, Mismatch


def maker(name: str) -> Callable[..., Any]:
    """An id's parallel form, where it has one."""
    zoo = importlib.import_module("pettingzoo")
    if name.startswith("mpe/"):
        import_extra("mpe2", "games", name, ("env", "id"))  # which registers them
    if name not in zoo.parallel_registry and name not in zoo.aec_registry:
        known = {*zoo.aec_registry, *zoo.parallel_registry}
        raise JobError(f"PettingZoo has no env {name!r}{suggest(name, known)}", ("env", "id"))
    return partial(zoo.make, "parallel" if name in zoo.parallel_registry else "aec", name)


def describe_agents(env: Any) -> Agents:
    """Each agent that makes choices is given a mask, which the probe drops if none ever comes."""
    if not (agents := list(getattr(env, "possible_agents", ()))):
        raise Mismatch("it must list its possible_agents")
    spaces = tuple(describe(env.observation_space(agent), env.action_space(agent), masked=True) for agent in agents)
    state = describe_state(space) if (space := getattr(env, f"{STATE}_space", None)) is not None else ()
    return Agents(names=tuple(map(str, agents)), spaces=spaces, state=state)


class ZooGames(Games):
    """Each episode has a seed of its own, and an env's history rebuilds it, as in `SerialBatch`."""

    def __init__(self, envs: Sequence[Any], hall: Hall, keeper: StateKeeper | None) -> None:
        super().__init__(hall)
        self.copies, self._turns = envs, form_of(envs[0]) is Form.TURNS
        self._ids = list(envs[0].possible_agents)
        self._indices = {agent: index for index, agent in enumerate(self._ids)}
        self._has_choices = [bool(spaces.action.sizes) for spaces in self.agents.spaces]
        masked = any(spaces.has_mask_in_info for spaces in self.agents.spaces)
        self._mask_methods = [mask_method(env) if masked else None for env in envs]
        self._has_ended = np.zeros(self.acting.shape, bool)  # in this episode
        self._pays_at_once = hall.pays_at_once
        self._paid = np.zeros(self.acting.shape)  # of each agent's reward since its last turn
        self._logs = {kind: ActionLog() for kind in self._observations}
        self._histories = Histories(self.size, hall.seeds, keeper)
        self._checksums = self._histories.checksums

    def start(self, envs: Array) -> None:
        self._for_each(envs.tolist(), lambda env: self._histories.next_episode(env, self._begin, self._limit))

    def step(self, actions: Actions) -> Turn:
        for kind, log in self._logs.items():
            log.append(actions[kind], needed=max(self._histories.ages))
        turn, given = self._blank_turn(), self._for_envs(actions)
        self._for_each(range(self.size), lambda env: self._advance(env, given, turn))
        return turn

    def snapshot(self) -> State:
        steps = self._histories.replayable_steps(self._limit)
        return self._histories.snapshot(self._limit) | {"actions": [log.latest(steps) for log in self._logs.values()]}

    def why_inexact(self) -> str:
        return self._histories.why_inexact(self._limit)

    def restore(self, snapshot: State, calls: Sequence[PastCall] = ()) -> Rebuild:
        logged = dict(zip(self._logs, snapshot["actions"], strict=True))
        self._logs = {kind: ActionLog(rows) for kind, rows in logged.items()}

        def advance(env: int, row: int) -> bool:
            turn = self._blank_turn()
            self._advance(env, self._for_envs({kind: rows[row] for kind, rows in logged.items()}), turn)
            return bool(turn.over[env])

        meter, self._meter = self._meter, None
        past = [PastCalls(env, calls) for env in self.copies]
        rebuild = self._histories.restore(snapshot, self._begin, advance, len(snapshot["actions"][0]), past)
        self._meter = meter
        return rebuild

    def close(self) -> None:
        with ExitStack() as exits:  # which goes on if one of them fails
            for env in self.copies:
                exits.callback(env.close)

    def render(self) -> tuple[Any, dict[str, Any]]:
        return self.copies[0].render(), self.copies[0].metadata

    @property
    def _limit(self) -> int:
        return min(log.limit for log in self._logs.values())

    def _for_each(self, envs: Sequence[int], do: Callable[[int], None]) -> None:
        for env in envs:
            try:
                do(env)
            except BaseException as error:
                note_episode(error, env, self._histories.seed(env), self._histories.steps[env])
                raise

    def _for_envs(self, actions: Actions) -> list[Sequence[Any]]:
        """For each agent, by slot."""
        by_kind = {kind: self.agents.spaces[kind].action.for_each_env(rows) for kind, rows in actions.items()}
        return [by_kind[kind] for kind in self.agents.kinds]

    def _begin(self, i: int) -> None:
        self._has_ended[i], self._paid[i] = False, 0
        for rows in self._observations.values():  # A central critic sees zeros for an agent that is not there yet.
            for values in rows.values():
                values[i * self.count : (i + 1) * self.count] = 0
        result = self.copies[i].reset(seed=self._histories.seed(i))
        if self._turns:
            self._to_next_turn(i, self._blank_turn())
        else:
            observations, infos = unpack_reset(result)
            self._observe_all(i, list(self.copies[i].agents), observations, infos)
        if not self.acting[i].any():
            raise Mismatch("no agent can act after reset()")
        self._finish(i)

    def _advance(self, i: int, given: list[Sequence[Any]], turn: Turn) -> None:
        env, first = self.copies[i], i * self.count
        chosen = {self._ids[a]: given[a][first + a] for a, acts in enumerate(self.acting[i].tolist()) if acts}
        if self._turns:
            env.step(*chosen.values())
            self._to_next_turn(i, turn)
        else:
            self._read_parallel(i, chosen, unpack_step(env.step(chosen)), turn)
        turn.over[i] = not any(self.acting[i].tolist())
        self._histories.ages[i] += 1
        self._histories.steps[i] += 1
        self._checksums[i] = crc32(turn.rewards[i].data, self._checksums[i])
        self._finish(i)

    def _to_next_turn(self, i: int, turn: Turn) -> None:
        """`last` gives the reward since an agent last acted. One that is done must step with None."""
        env = self.copies[i]
        self.acting[i] = self.next_up[i] = False
        for _ in range(self.count + 1):
            if not env.agents:
                return
            a, (observation, reward, terminated, truncated, info) = self._index(env.agent_selection), env.last()
            turn.rewards[i, a] += as_number(reward) - self._paid[i, a]
            self._paid[i, a], self.next_up[i, a] = 0, not (terminated or self.next_up[i].any())
            self._observe(i, a, observation, info, final=terminated or truncated)
            if not (terminated or truncated):
                self.acting[i, a] = True
                if self._pays_at_once:
                    self._pay_those_waiting(i, turn)
                for other in env.agents if self._central and not self._states else ():
                    if other != env.agent_selection:
                        self._observe(i, self._index(other), env.observe(other), {}, final=True, counted=False)
                return
            turn.terminated[i, a], turn.truncated[i, a] = terminated, truncated
            env.step(None)
        raise Mismatch("step(None) must remove an agent that is done from env.agents")

    def _pay_those_waiting(self, i: int, turn: Turn) -> None:
        """PettingZoo keeps what `last` will give each agent, which then pays only the rest."""
        env = self.copies[i]
        for agent, earned in env._cumulative_rewards.items():
            if agent != env.agent_selection and agent in env.agents:
                a, earned = self._index(agent), as_number(earned)
                turn.rewards[i, a] += earned - self._paid[i, a]
                self._paid[i, a] = earned

    def _read_parallel(self, i: int, chosen: Mapping[Any, Any], result: tuple[Any, ...], turn: Turn) -> None:
        observations, rewards, terminated, truncated, infos = result
        if not all(type(part) is dict or isinstance(part, Mapping) for part in result):
            raise Mismatch("step() must give five dicts, each by agent")
        for agent, reward in rewards.items():
            turn.rewards[i, a := self._index(agent)] = as_number(reward)
            if agent not in chosen and self._has_ended[i, a] and turn.rewards[i, a]:
                self.quirks[PAYS_AFTER_THE_END] = LATE_REWARD.format(agent=agent)
        listed = list(self.copies[i].agents)
        living = [agent for agent in listed if not (terminated.get(agent) or truncated.get(agent))]
        ended = [agent for agent in chosen if agent not in living]
        for agent in ended:
            a, is_truncated = self._indices[agent], bool(truncated.get(agent))
            turn.terminated[i, a], turn.truncated[i, a] = bool(terminated.get(agent)) or not is_truncated, is_truncated
            self._has_ended[i, a] = True
            if agent in observations:
                self._observe(i, a, observations[agent], infos.get(agent, {}), final=True)
        self._observe_all(i, living, observations, infos)
        # One that ends and stays listed while the game goes on has respawned, and sees the start of its next life.
        for agent in (agent for agent in ended if living and agent in listed and agent in observations):
            if not turn.terminated[i, a := self._indices[agent]]:
                self.quirks[RESPAWNS_WHEN_CUT] = CUT_RESPAWN.format(agent=agent)
            self.acting[i, a] = True
            self._observe(i, a, observations[agent], infos.get(agent, {}), final=False, counted=False)

    def _observe_all(
        self, i: int, living: list[Any], observations: Mapping[Any, Any], infos: Mapping[Any, Any]
    ) -> None:
        self.acting[i] = False
        for agent in living:
            if agent not in observations:
                raise Mismatch(f"{agent} is in env.agents, but was given no observation")
            self.acting[i, a := self._index(agent)] = True
            self._observe(i, a, observations[agent], infos.get(agent, {}), final=False)

    def _observe(
        self, i: int, a: int, observation: Any, info: Mapping[str, Any], final: bool, counted: bool = True
    ) -> None:
        """No action follows a `final` observation, so it needs no mask, and a turn-based env may give None for it."""
        if final and observation is None:
            return
        slot, rows, spaces = i * self.count + a, self._observations[self.agents.kinds[a]], self.agents.spaces[a]
        mask = self._mask(i, a, info) if self._has_choices[a] and not final else None
        for leaf in spaces.inputs if final else spaces.leaves:
            row = rows[leaf.name][slot : slot + 1]
            try:
                unmasked = leaf.in_info and mask is None  # Only some agents may need one.
                row[0] = True if unmasked else leaf.read(observation, {MASK_KEY: mask})
            except Mismatch as error:
                raise Mismatch(f"{self.agents.names[a]}'s {error}") from None
            self._checksums[i] = crc32(row.data, self._checksums[i])
        if self._meter and counted and self.counted[i]:
            self._meter.add(info, bool(final))

    def _mask(self, i: int, a: int, info: Mapping[str, Any]) -> Any:
        """`action_masks()` gives one by agent, or else the one that holds for whoever acts."""
        mask = info.get(MASK_KEY)
        if mask is None and (method := self._mask_methods[i]):
            mask = method()
            if isinstance(mask, Mapping) and mask.keys() <= self._indices.keys():
                mask = mask.get(self._ids[a])
        if mask is not None:
            self.quirks[GIVES_MASKS] = LATE_MASK
        return mask

    def _finish(self, i: int) -> None:
        if self._states:
            state = self.copies[i].state()
            for leaf in self.agents.state:
                self._states[leaf.name][i] = leaf.read(state, {})

    def _index(self, agent: Any) -> int:
        if agent not in self._indices:
            raise Mismatch(f"{agent!r} is not among its possible_agents")
        return self._indices[agent]
