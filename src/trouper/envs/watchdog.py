"""Breaking out of a call into an env that doesn't return, with a traceback of where it is stuck."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

LOOKS = 8  # in each time-out
SECONDS_TO_BUILD = 15.0  # on top of the time-out, where envs are made and so import their libraries

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


class Hang(BaseException):
    """Not an `Exception`, which an env that retries for ever would catch."""


@contextmanager
def watchdog(seconds: float) -> Iterator[None]:
    """Raises `Hang` inside any one call out of this package that lasts so long. A long series of calls is no hang.

    It needs the main thread and SIGALRM, and does nothing where the program or the env has its own use for that.
    """
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGALRM) != signal.SIG_DFL:
        yield
        return
    watched, looks = None, 0

    def look(number: int, frame: FrameType | None) -> None:
        nonlocal watched, looks
        call = None
        while frame and not frame.f_code.co_filename.startswith(_PACKAGE):
            call, frame = frame, frame.f_back
        watched, looks = call, looks + 1 if call and call is watched else 0
        if looks >= LOOKS:
            raise Hang(f"no answer within rollout.timeout_s, after {seconds:g} s; raise it if the env is only slow")

    signal.signal(signal.SIGALRM, look)
    signal.setitimer(signal.ITIMER_REAL, seconds / LOOKS, seconds / LOOKS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        if signal.getsignal(signal.SIGALRM) is look:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
