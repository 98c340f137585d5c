"""What the examination of an env does with it, each in a process that it starts for the purpose."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice, takewhile
from typing import Any, NamedTuple

from trouper.envs.playing import Place, PlayedCopy, Trace
from trouper.envs.process_state import stop_handlers
from trouper.envs.source import EnvSource
from trouper.envs.state.counters import SharedCounters
from trouper.envs.state.saver import StateSaver
from trouper.envs.watchdog import exit_if_stuck, watchdog
from trouper.machine import one_thread

Memory = dict[str, Any]

_LONGER_STEPS, _LONGER_CPU_SECONDS, _LONGER_SECONDS = 400, 0.1, 1.0  # so a busy machine plays as many as an idle one
_WRITING = os.O_WRONLY | os.O_RDWR
_EFFECTS = ("os.kill", "os.killpg", "os.link", "os.mkdir", "os.remove", "os.rename", "os.symlink", "os.system")


class Setting(NamedTuple):
    source: EnvSource
    place: Place
    steps: int
    seconds: float  # that one call into the env may take


class Course(NamedTuple):
    """What a copy did."""

    trace: Trace
    generators: dict[str, int | None]  # where its own random generators have got to
    disturbs: bool  # whether it changed what another copy, or the process, depends on


def begin(memory: Memory) -> None:
    """From here on, the files that this process opens are noted.

    The last experiments take an env further than the run has, which may set off anything. From then on, the process
    ends rather than let it write a file or send a signal.
    """
    exit_if_stuck()
    read, written = memory["read"], memory["written"] = set[str](), set[str]()

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        writes = event == "open" and bool(arguments[2] & _WRITING)
        if memory.get("forbids_effects") and (writes or event in _EFFECTS):
            os._exit(0)
        if event == "open" and isinstance(arguments[0], str | bytes | os.PathLike):
            (written if writes else read).add(os.path.abspath(os.fsdecode(arguments[0])))

    sys.addaudithook(note)


def opened_files(memory: Memory) -> tuple[set[str], set[str]]:
    """Those that have been read, and those that have been written."""
    return memory.get("read", set()), memory.get("written", set())


def play_alone(memory: Memory, setting: Setting) -> Course:
    with _watched(setting), closing(PlayedCopy(setting.source, setting.place)) as copy:
        saver = None if setting.source.tensors else StateSaver(copy.env)
        with setting.source.builder.process_state.active():  # which would otherwise undo each step's changes
            handlers, trace = stop_handlers(), list(islice(copy.steps(saver), setting.steps))
            return Course(trace, saver.used_generators() if saver else {}, handlers != stop_handlers())


def play_beside_another(memory: Memory, setting: Setting) -> Course:
    """The two copies take their steps in turn."""
    with (
        _watched(setting),
        closing(PlayedCopy(setting.source, setting.place)) as copy,
        closing(PlayedCopy(setting.source, setting.place, companion=True)) as companion,
    ):
        savers = StateSaver(copy.env), StateSaver(companion.env)
        pairs = islice(zip(copy.steps(savers[0]), companion.steps(savers[1]), strict=True), setting.steps)
        return Course([own for own, _ in pairs], {}, savers[0].changes_what_is_shared_with(savers[1]))


def repeats_for_longer(memory: Memory, setting: Setting) -> bool:
    """Plays many more steps twice, if they are quick, to catch an unseeded draw that is rare."""
    cpu_deadline, deadline = time.process_time() + _LONGER_CPU_SECONDS, time.perf_counter() + _LONGER_SECONDS

    def is_in_time(_: object) -> bool:
        return time.process_time() < cpu_deadline and time.perf_counter() < deadline

    with _watched(setting), closing(PlayedCopy(setting.source, setting.place)) as copy:
        trace = list(takewhile(is_in_time, islice(copy.steps(), _LONGER_STEPS)))
    return play_alone(memory, setting._replace(steps=len(trace))).trace == trace


def play_far_ahead(memory: Memory, setting: Setting) -> Trace | None:
    """Plays as if the counters in the user's modules and classes had run for a long time. None if there are none."""
    counters = SharedCounters(setting.source.builder.creator)
    play_alone(memory, setting)
    memory["forbids_effects"] = True
    with counters.advanced() as are_any:
        return play_alone(memory, setting).trace if are_any else None


def hold(memory: Memory, setting: Setting, companion: bool) -> None:
    """Builds a copy and starts it, and keeps it until `release`."""
    with _watched(setting):
        memory["held"] = PlayedCopy(setting.source, setting.place, companion)
        next(memory["held"].steps())


def release(memory: Memory) -> None:
    memory.pop("held").close()


@contextmanager
def _watched(setting: Setting) -> Iterator[None]:
    setting.source.isolated = False  # This process is all that it needs.
    with one_thread(), watchdog(setting.seconds):
        yield
