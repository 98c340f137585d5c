"""Ordinary Gymnasium envs, stepped one after another."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from zlib import crc32

import numpy as np

from trouper.arrays import Array, State, as_array
from trouper.envs.action_log import ActionLog
from trouper.envs.batch import Outcome, Rebuild, ShardBatch, unpack_reset, unpack_step
from trouper.envs.calls import PastCall, PastCalls
from trouper.envs.faults import note_episode
from trouper.envs.forms import mask_method
from trouper.envs.history import Histories
from trouper.envs.info_meter import InfoMeter
from trouper.envs.quirks import GIVES_MASKS, LATE_MASK
from trouper.envs.state.keeper import StateKeeper
from trouper.spaces import MASK_KEY, Mismatch, Spaces


class SeveralRewards(Mismatch):
    """The env may have several agents."""


class SerialBatch(ShardBatch):
    """Resets an env in the step that ends its episode, so every step is a transition.

    Each episode has a seed of its own. An env's history rebuilds it, and a checksum of what it returned tells whether
    that worked.
    """

    def __init__(
        self,
        envs: Sequence[Any],
        spaces: Spaces,
        seeds: np.random.Generator,
        meter: InfoMeter | None,
        keeper: StateKeeper | None,
    ) -> None:
        super().__init__(len(envs), spaces, seeds, meter)
        self.copies = envs
        self._mask_methods = [mask_method(env) if spaces.has_mask_in_info else None for env in envs]
        self._rewards = np.zeros(self.size)
        self._reward_slots = [self._rewards[i : i + 1] for i in range(self.size)]
        self._slots = [
            [(leaf, self.observations[leaf.name][i : i + 1]) for leaf in spaces.leaves] for i in range(self.size)
        ]
        self._log, self._histories = ActionLog(), Histories(self.size, seeds, keeper)

    def reset(self) -> None:
        for i in range(self.size):
            self._histories.next_episode(i, self._begin, self._log.limit)

    def step(self, actions: Array) -> Outcome:
        self._log.append(actions, needed=max(self._histories.ages))
        terminated, truncated = np.zeros((2, self.size), bool)
        finals = []
        for i, action in self._acting(actions):
            terminal, is_truncated, info = self._advance(i, action)
            if self._meter and (terminal or is_truncated or self._meter.reads_every_step):
                self._meter.add(info, terminal or is_truncated)
            if terminal or is_truncated:
                terminated[i], truncated[i] = terminal, is_truncated
                finals.append([slot.copy() for _, slot in self._slots[i]])
                self._after_ending(i)
        by_leaf = zip(self.observations, zip(*finals, strict=True), strict=False)
        final_observations = {name: np.concatenate(rows) for name, rows in by_leaf}
        return Outcome(self._rewards, terminated, truncated, final_observations or None)

    def snapshot(self) -> State:
        histories, limit = self._histories, self._log.limit
        return histories.snapshot(limit) | {"actions": self._log.latest(histories.replayable_steps(limit))}

    def why_inexact(self) -> str:
        return self._histories.why_inexact(self._log.limit)

    def restore(self, snapshot: State, calls: Sequence[PastCall] = ()) -> Rebuild:
        self._log, actions = ActionLog(snapshot["actions"]), snapshot["actions"]

        def advance(i: int, row: int) -> bool:
            terminated, truncated, _ = self._advance(i, self.spaces.action.for_each_env(actions[row, i : i + 1])[0])
            return terminated or truncated

        past = [PastCalls(env, calls) for env in self.copies]
        return self._histories.restore(snapshot, self._begin, advance, len(actions), past)

    def close(self) -> None:
        with ExitStack() as exits:  # which goes on if one of them fails
            for env in self.copies:
                exits.callback(env.close)

    def render(self) -> tuple[Any, dict[str, Any]]:
        return self.copies[0].render(), self.copies[0].metadata

    def _acting(self, actions: Array) -> Any:
        """Pairs of an env's index and its action."""
        return enumerate(self.spaces.action.for_each_env(actions))

    def _after_ending(self, i: int) -> None:
        self._histories.next_episode(i, self._begin, self._log.limit)

    def _begin(self, i: int) -> None:
        result = self._call(i, self.copies[i].reset, seed=self._histories.seed(i))
        self._observe(i, *unpack_reset(result), checksum=self._histories.checksums[i], ended=False)

    def _call(self, i: int, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            note_episode(error, i, self._histories.seed(i), self._histories.steps[i])
            raise

    def _advance(self, i: int, action: Any) -> tuple[bool, bool, dict[str, Any]]:
        try:  # This is `_call`, written out since it runs at every step.
            result = self.copies[i].step(action)
        except BaseException as error:
            note_episode(error, i, self._histories.seed(i), self._histories.steps[i])
            raise
        observation, reward, terminated, truncated, info = unpack_step(result)
        try:
            self._rewards[i] = reward if isinstance(reward, float | int) else float(as_array(reward).item())
            terminated, truncated = bool(terminated), bool(truncated)
        except (TypeError, ValueError, RuntimeError):
            mismatch = SeveralRewards if isinstance(reward, list | tuple) or np.ndim(reward) else Mismatch
            given = (reward, terminated, truncated)
            raise mismatch(f"step() must give one reward and two flags, not {given!r:.80}") from None
        histories = self._histories
        histories.ages[i] += 1
        histories.steps[i] += 1
        checksum = crc32(self._reward_slots[i].data, histories.checksums[i])
        self._observe(i, observation, info, checksum, terminated or truncated)
        return terminated, truncated, info

    def _observe(self, i: int, observation: Any, info: dict[str, Any], checksum: int, ended: bool) -> None:
        mask = info.get(MASK_KEY)
        if mask is None and not ended and (method := self._mask_methods[i]):  # No action follows a final observation.
            info = {MASK_KEY: (mask := self._call(i, method))}
        if mask is not None and self.spaces.action.sizes:
            self.quirks[GIVES_MASKS] = LATE_MASK
        for leaf, slot in self._slots[i]:
            slot[0] = True if leaf.in_info and mask is None else leaf.read(observation, info)
            checksum = crc32(slot.data, checksum)
        self._histories.checksums[i] = checksum


class SerialEpisodes(SerialBatch):
    """For evaluation: an env plays one episode after each `reset`, and then waits, as in a loop of the user's own."""

    def reset(self) -> None:
        self.live = self.counted.copy()
        for i in np.flatnonzero(self.live).tolist():
            self._histories.next_episode(i, self._begin, self._log.limit)
        for values in self.observations.values():  # An env that sits out needs something valid to act on.
            values[~self.live] = values[0]

    def _acting(self, actions: Array) -> Any:
        self._rewards[:] = 0
        return [(i, action) for i, action in super()._acting(actions) if self.live[i]]

    def _after_ending(self, i: int) -> None:
        self.live[i] = False
