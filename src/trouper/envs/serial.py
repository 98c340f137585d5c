"""Ordinary Gymnasium envs, stepped one after another."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from itertools import product
from typing import Any
from zlib import crc32

import gymnasium
import numpy as np

from trouper.arrays import Array, State
from trouper.envs.action_log import ActionLog
from trouper.envs.batch import Outcome, Rebuild, ShardBatch, unpack_reset, unpack_step
from trouper.envs.faults import note_episode
from trouper.envs.info_meter import InfoMeter
from trouper.envs.replaying import replayed
from trouper.spaces import Mismatch, Spaces


class SerialBatch(ShardBatch):
    """Resets an env in the step that ends its episode, so every step is a transition.

    Each episode has a seed of its own. That seed and the actions since rebuild it, and a checksum of what
    the env returned tells whether they did.
    """

    def __init__(
        self,
        envs: Sequence[gymnasium.Env[Any, Any]],
        spaces: Spaces,
        seeds: np.random.Generator,
        meter: InfoMeter | None,
    ) -> None:
        super().__init__(len(envs), spaces, seeds, meter)
        self._envs = envs
        # An env may draw from `space.sample()`, and a space that its class holds would be shared between shards.
        for env, name in product(envs, ("observation_space", "action_space")):
            with suppress(AttributeError):  # A wrapper may be what declares the space, or a property.
                space = deepcopy(getattr(env.unwrapped, name))
                space.seed(self._new_seed())
                setattr(env.unwrapped, name, space)
        self._rewards = np.zeros(self.size)
        self._reward_slots = [self._rewards[i : i + 1] for i in range(self.size)]
        self._slots = [
            [(leaf, self.observations[leaf.name][i : i + 1]) for leaf in spaces.leaves] for i in range(self.size)
        ]
        self._log = ActionLog()
        self._episode_seeds = [0] * self.size
        self._ages = [0] * self.size
        self._checksums = [0] * self.size

    def reset(self) -> None:
        for i in range(self.size):
            self._begin(i, self._new_seed())

    def step(self, actions: Array) -> Outcome:
        self._log.append(actions, needed=max(self._ages))
        terminated, truncated = np.zeros((2, self.size), bool)
        finals = []
        for i, action in enumerate(self.spaces.action.for_each_env(actions)):
            terminal, cut, info = self._advance(i, action)
            if self._meter:
                self._meter.add(info, terminal or cut)
            if terminal or cut:
                terminated[i], truncated[i] = terminal, cut
                finals.append([slot.copy() for _, slot in self._slots[i]])
                self._begin(i, self._new_seed())
        by_leaf = zip(self.observations, zip(*finals, strict=True), strict=False)
        final_observations = {name: np.concatenate(rows) for name, rows in by_leaf}
        return Outcome(self._rewards, terminated, truncated, final_observations or None)

    def snapshot(self) -> State:
        replayable = [age for age in self._ages if age <= self._log.limit]
        return {
            "seeds": dict(self._seeds.bit_generator.state),
            "episode_seeds": np.array(self._episode_seeds),
            "ages": np.array(self._ages),
            "checksums": np.array(self._checksums),
            "actions": self._log.latest(max(replayable, default=0)),
        }

    def restore(self, snapshot: State) -> Rebuild:
        self._seeds.bit_generator.state = snapshot["seeds"]
        self._log = ActionLog(snapshot["actions"])
        problems = [self._replay(i, snapshot) for i in range(self.size)]
        for i, problem in enumerate(problems):
            if problem:
                self._begin(i, self._new_seed())
        return Rebuild(np.array([bool(problem) for problem in problems]), max(problems))

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def render(self) -> tuple[Any, dict[str, Any]]:
        return self._envs[0].render(), self._envs[0].metadata

    def _replay(self, i: int, snapshot: State) -> str:
        """Rebuilds env i, or says why it can't be."""
        age, actions = int(snapshot["ages"][i]), snapshot["actions"]
        if age > len(actions):
            return f"an episode was {age:,} steps old, which is too long to replay"

        def arrives() -> bool:
            history = self.spaces.action.for_each_env(actions[len(actions) - age :, i]) if age else ()
            ended = any(any(self._advance(i, action)[:2]) for action in history)
            return not ended and self._checksums[i] == int(snapshot["checksums"][i])

        return replayed(lambda: self._begin(i, int(snapshot["episode_seeds"][i])), arrives)

    def _begin(self, i: int, seed: int) -> None:
        self._episode_seeds[i], self._ages[i] = seed, 0
        self._observe(i, *unpack_reset(self._call(i, self._envs[i].reset, seed=seed)), checksum=0, ended=False)

    def _call(self, i: int, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            note_episode(error, i, self._episode_seeds[i], self._ages[i])
            raise

    def _advance(self, i: int, action: Any) -> tuple[bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = unpack_step(self._call(i, self._envs[i].step, action))
        try:
            self._rewards[i] = reward if isinstance(reward, float | int) else float(np.asarray(reward).item())
            terminated, truncated = bool(terminated), bool(truncated)
        except (TypeError, ValueError):
            given = (reward, terminated, truncated)
            raise Mismatch(f"step() must give one reward and two flags, not {given!r:.80}") from None
        self._ages[i] += 1
        checksum = crc32(self._reward_slots[i].data, self._checksums[i])
        self._observe(i, observation, info, checksum, terminated or truncated)
        return terminated, truncated, info

    def _observe(self, i: int, observation: Any, info: dict[str, Any], checksum: int, ended: bool) -> None:
        for leaf, slot in self._slots[i]:
            # No action follows a final observation, so its info may leave the mask out.
            absent = ended and leaf.in_info and leaf.path[0] not in info
            slot[0] = True if absent else leaf.read(observation, info)
            checksum = crc32(slot.data, checksum)
        self._checksums[i] = checksum
