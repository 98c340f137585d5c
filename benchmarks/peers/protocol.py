"""What the peers' scripts share: the command line, the timed window and the result.

Usage: python SCRIPT WORK SETTING SECONDS, with a seed in place of SECONDS for solve_cartpole.
The last line of output is {"env_steps": ..., "seconds": ..., "updates": ...}.
"""

import json
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from statistics import fmean
from typing import Any, NamedTuple

WARM_UP_ROUNDS = 3
WARM_UP_SECONDS = 1.0  # after the first round, which may compile
SOLVED_RETURN = 475
SOLVED_EPISODES = 100
GIVE_UP_STEPS = 2_000_000


class Setting(NamedTuple):
    """A name such as `envpool-compile-t2`: switches, then the number of threads."""

    switches: frozenset[str]
    threads: int

    @classmethod
    def parse(cls, name: str) -> "Setting":
        *switches, threads = name.split("-")
        return cls(frozenset(switches), int(threads.removeprefix("t")))

    def has(self, switch: str) -> bool:
        return switch in self.switches

    def number(self, letter: str) -> int:
        """Reads a switch such as `g16`."""
        return next(int(own[1:]) for own in self.switches if own[0] == letter and own[1:].isdigit())


class SacWork(NamedTuple):
    env: str
    width: int
    batch_size: int


SAC_WORKS = {"sac_halfcheetah": SacWork("HalfCheetah-v5", 256, 256), "sac_pendulum": SacWork("Pendulum-v1", 64, 100)}


class Result(NamedTuple):
    env_steps: int
    seconds: float
    updates: int


class Window:
    """Opens at the end of a round once warm, and closes at the end of the first round that is `seconds` later."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.rounds = 0
        self.warm_at = 0.0
        self.opened: Result | None = None
        self.result: Result | None = None

    def finished(self, env_steps: int, updates: int) -> bool:
        """Takes the running totals after each round."""
        now = time.perf_counter()
        self.rounds += 1
        if self.rounds == 1:
            self.warm_at = now + WARM_UP_SECONDS
        if self.opened is None:
            if self.rounds >= WARM_UP_ROUNDS and now >= self.warm_at:
                self.opened = Result(env_steps, now, updates)
        elif self.result is None and now - self.opened.seconds >= self.seconds:
            steps_before, started, updates_before = self.opened
            self.result = Result(int(env_steps - steps_before), now - started, int(updates - updates_before))
        return self.result is not None


class Solving:
    """Finishes when the mean return of the last training episodes first reaches the target."""

    def __init__(self) -> None:
        self.started = time.perf_counter()
        self.returns: deque[float] = deque(maxlen=SOLVED_EPISODES)
        self.solved = False
        self.result: Result | None = None

    def record(self, returns: Iterable[float]) -> None:
        for value in returns:
            self.returns.append(float(value))
            self.solved |= len(self.returns) == SOLVED_EPISODES and fmean(self.returns) >= SOLVED_RETURN

    def finished(self, env_steps: int, updates: int) -> bool:
        if self.solved:
            self.result = Result(int(env_steps), time.perf_counter() - self.started, int(updates))
        elif env_steps > GIVE_UP_STEPS:
            sys.exit(f"not solved in {GIVE_UP_STEPS:,} steps")
        return self.solved


class Updates:
    """Counts the steps of a torch optimiser."""

    def __init__(self, optimiser: Any) -> None:
        self.count = 0
        optimiser.register_step_post_hook(self._stepped)

    def _stepped(self, *_: object) -> None:
        self.count += 1


def tune_torch(threads: int) -> None:
    import torch

    torch.set_num_threads(threads)
    torch.distributions.Distribution.set_default_validate_args(False)


def run(
    works: Mapping[str, Callable[[Setting, float], Result | None]], tune: Callable[[int], None] = tune_torch
) -> None:
    """`tune` gives the library its number of threads."""
    if len(sys.argv) != 4 or sys.argv[1] not in works:
        sys.exit(f"usage: python {sys.argv[0]} {{{','.join(works)}}} SETTING SECONDS")
    work, setting, number = sys.argv[1], Setting.parse(sys.argv[2]), float(sys.argv[3])
    tune(setting.threads)
    result = works[work](setting, number)
    if result is None:
        sys.exit("training ended before the measurement did")
    print("\n" + json.dumps(result._asdict()), flush=True)
