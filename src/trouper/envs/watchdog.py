"""Breaking out of a call into an env that doesn't return, with a traceback of where it is stuck."""

import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

SECONDS_TO_BUILD = 15.0  # on top of the time-out, where envs are made and so import their libraries

_PAUSE_SECONDS = 0.2
_UNWATCHED_SHARE = 0.1  # of the time-out, at the start of a watch
_SIGNAL = signal.SIGVTALRM  # Envs and test runners have their own uses for SIGALRM.
_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


class Hang(BaseException):
    """Not an `Exception`, which an env that retries for ever would catch."""


@dataclass
class _Watch:
    seconds: float
    call: FrameType | None = None
    lasted: float = 0  # counted in looks, so that the time for which the process was suspended is left out
    has_looked: bool = False
    signalled: bool = False


class _Lookout:
    """A thread that watches the main one. It signals only a stuck call, since a signal makes system calls fail."""

    def __init__(self) -> None:
        self.lock, self.may_exit = threading.Lock(), False
        self.watch: _Watch | None = None
        self._thread: threading.Thread | None = None

    def begin(self, watch: _Watch) -> None:
        with self.lock:
            self.watch = watch
            if not (self._thread and self._thread.is_alive()):
                self._postpone_exit(watch)
                self._thread = threading.Thread(target=self._run, name="trouper-watchdog", daemon=True)
                self._thread.start()

    def _run(self) -> None:
        while True:
            time.sleep(_PAUSE_SECONDS)
            with self.lock:
                if not self.watch:
                    self._thread = None
                    if self.may_exit:
                        faulthandler.cancel_dump_traceback_later()
                    return
                self._postpone_exit(self.watch)
                with suppress(AttributeError):  # Python 3.11 may give a stale frame while the main thread moves on.
                    self._look(self.watch)

    def _postpone_exit(self, watch: _Watch) -> None:
        """A call that keeps the interpreter's lock stops this thread too. Faulthandler's own needs no lock."""
        if self.may_exit:
            faulthandler.dump_traceback_later(2 * watch.seconds + SECONDS_TO_BUILD, exit=True, file=2)

    def _look(self, watch: _Watch) -> None:
        """Holding a frame keeps its callers' tensors in memory, so a watch that ends early is never looked at.

        The call that the first look finds is taken to have lasted since the watch began.
        """
        if not watch.has_looked and watch.lasted + _PAUSE_SECONDS < _UNWATCHED_SHARE * watch.seconds:
            watch.lasted += _PAUSE_SECONDS
            return
        main = threading.main_thread().ident or 0
        call = _foreign_call(sys._current_frames().get(main))
        if watch.has_looked:
            watch.lasted = watch.lasted + _PAUSE_SECONDS if call and call is watch.call else 0
        watch.call, watch.has_looked = call, True
        if self.may_exit and watch.lasted > 2 * watch.seconds + SECONDS_TO_BUILD:
            os._exit(1)
        if watch.lasted >= watch.seconds and not watch.signalled:
            watch.signalled = True
            signal.pthread_kill(main, _SIGNAL)


_lookout = _Lookout()


def exit_if_stuck() -> None:
    """For a process that can be replaced: it ends if a call outlasts `Hang`, as one in native code does."""
    _lookout.may_exit = True


@contextmanager
def watchdog(seconds: float) -> Iterator[None]:
    """Raises `Hang` inside any one call out of this package that lasts so long. A long series of calls is no hang.

    It needs the main thread, and does nothing inside another watchdog.
    """
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(_SIGNAL) != signal.SIG_DFL:
        yield
        return
    watch = _Watch(seconds)

    def interrupt(number: int, frame: FrameType | None) -> None:
        watch.signalled = False  # If the env catches even this, it gets another.
        if watch.call and watch.call is _foreign_call(frame):
            raise Hang(f"no answer within rollout.timeout_s, after {seconds:g} s; raise it if the env is only slow")

    signal.signal(_SIGNAL, interrupt)
    _lookout.begin(watch)
    try:
        yield
    finally:
        with _lookout.lock:
            # A frame holds its callers' tensors. If the lookout freed those as Python exits, the process would abort.
            _lookout.watch = watch.call = None
        if signal.getsignal(_SIGNAL) is interrupt:
            if watch.signalled:  # Discards one that is on its way, which would end the process.
                signal.signal(_SIGNAL, signal.SIG_IGN)
            signal.signal(_SIGNAL, signal.SIG_DFL)


def _foreign_call(frame: FrameType | None) -> FrameType | None:
    """The frame that this package called last, if the stack ends outside it."""
    call = None
    while frame and not frame.f_code.co_filename.startswith(_PACKAGE):
        call, frame = frame, frame.f_back
    return call
