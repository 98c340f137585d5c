"""What it takes to rebuild each of a shard's single envs: a saved state, the seeds since, and the number of steps."""

from collections.abc import Callable, Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from trouper.arrays import Array, State
from trouper.envs.batch import SEED_LIMIT, Rebuild
from trouper.envs.calls import PastCalls
from trouper.envs.replaying import DIFFERENT, describe_exception
from trouper.envs.state.keeper import StateKeeper, describe_loss, describe_unsaved


class Histories:
    """An env's history starts at a reset, just before which its state was saved.

    Without a keeper, each reset starts a history. The batch logs the actions, counts its steps in `ages` and `steps`,
    and adds what its envs return to `checksums`.
    """

    def __init__(self, size: int, seeds: np.random.Generator, keeper: StateKeeper | None) -> None:
        self._keeper = keeper
        self._first_seeds: list[int] = seeds.integers(SEED_LIMIT, size=size).tolist()
        self._episodes = [-1] * size  # the number of each env's episode that is under way
        self._first_episodes = [0] * size  # of the histories
        self._states: list[Array | None] = [None] * size
        self._shown_states = list(self._states)  # the same list in each snapshot, until a state changes
        self.ages = [0] * size  # steps in the history
        self.steps = [0] * size  # steps in the episode
        self.checksums = [0] * size

    def seed(self, env: int) -> int:
        """Of the episode that is under way."""
        first, episode = self._first_seeds[env], self._episodes[env]
        return xxh3_64_intdigest(str(episode).encode(), first) % SEED_LIMIT if episode else first

    def next_episode(self, env: int, reset: Callable[[int], None], limit: int) -> None:
        """Calls `reset` with the env. The batch can log the actions of `limit` steps."""
        keeper, is_first, was_saved = self._keeper, self._episodes[env] < 0, False
        if not keeper:
            self._start_history(env, None)
        elif not is_first:
            must = self.ages[env] > limit // 2 or self.steps[env] > limit // 10
            was_saved = must or keeper.is_due(env)
            if was_saved:
                state = keeper.save(env, needs_all=not must and self._states[env] is None)
                if state is not None:
                    self._start_history(env, state)
        self._begin(env, self._episodes[env] + 1, reset)
        if keeper and is_first:
            keeper.mark(env)
        elif keeper and was_saved:
            keeper.check_after_reset(env)

    def replayable_steps(self, limit: int) -> int:
        """How many steps' actions a snapshot needs."""
        return max((age for age in self.ages if age <= limit), default=0)

    def why_inexact(self, limit: int) -> str:
        if max(self.ages) > limit:
            return _describe_length(limit)
        return describe_unsaved(self._keeper.lasting) if self._keeper else ""

    def snapshot(self, limit: int) -> State:
        for env, age in enumerate(self.ages):
            if age > limit and self._keeper and self._keeper.is_due(env):  # The episode will be lost, but not this.
                self._states[env] = self._keeper.save(env)
        if any(now is not shown for now, shown in zip(self._states, self._shown_states, strict=True)):
            self._shown_states = list(self._states)
        numbers = self._first_seeds, self._first_episodes, self._episodes, self.ages, self.checksums
        return {"histories": np.array(numbers), "states": self._shown_states}

    def restore(
        self,
        snapshot: State,
        reset: Callable[[int], None],
        advance: Callable[[int, int], bool],
        logged: int,
        calls: Sequence[PastCalls],
    ) -> Rebuild:
        """`advance` takes an env and a row of the `logged` actions, and says whether the episode has ended."""
        self._first_seeds, self._first_episodes, episodes, ages, checksums = snapshot["histories"].tolist()
        self._states = [None if state is None else np.array(state) for state in snapshot["states"]]
        restarted, reasons, raised = np.zeros(len(ages), bool), [], False
        for env, age in enumerate(ages):
            try:
                self._go_to_start(env, reset, calls[env], age)
                for row in range(logged - age, logged) if age <= logged else ():
                    calls[env].make(logged - row)
                    if advance(env, row):
                        self._begin(env, self._episodes[env] + 1, reset)
                problem = "" if self.checksums[env] == checksums[env] else DIFFERENT
            except Exception as error:
                problem, raised = describe_exception(error), True
            calls[env].make()  # A replay that was cut short has left some.
            if age > logged:
                problem = _describe_length(logged)
            loss = describe_loss(self._keeper.savers[env].lost()) if self._keeper else ""
            reasons.append(loss or problem)
            if problem:
                restarted[env], self._episodes[env] = True, episodes[env]
                self._start_history(env, self._keeper.save(env) if self._keeper else None)
                self._begin(env, episodes[env] + 1, reset)
        return Rebuild(restarted, max(reasons), raised)

    def _go_to_start(self, env: int, reset: Callable[[int], None], calls: PastCalls, age: int) -> None:
        state, episode = self._states[env], self._first_episodes[env]
        if self._keeper or calls.has_any(age + 1):
            self._begin(env, 0, reset)
        if self._keeper:
            self._keeper.mark(env)
            if state is None:
                return
            self._keeper.load(env, state, calls, age + 1)
        else:
            calls.make(age + 1)
        self.checksums[env] = 0
        self._begin(env, episode, reset)

    def _start_history(self, env: int, state: Array | None) -> None:
        self._states[env], self._first_episodes[env] = state, self._episodes[env] + 1
        self.ages[env] = self.checksums[env] = 0

    def _begin(self, env: int, episode: int, reset: Callable[[int], None]) -> None:
        self._episodes[env], self.steps[env] = episode, 0
        reset(env)


def _describe_length(limit: int) -> str:
    return f"an episode was over {limit:,} steps old, which is too long to replay"
