"""Ctrl-C and SIGTERM, held back until the run can be saved."""

import _thread
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

_ECHO_SECONDS = 1.0  # `timeout` and launchers deliver one request twice: to the process and to its group
_GRACE_SECONDS = 2.0  # in which most rounds finish
_REMINDER_SECONDS = 0.5
# It wakes the main thread from a wait. Few programs use it, and one that arrives late is ignored by default.
_REMINDER = signal.SIGURG


class StopRequest:
    def __init__(self) -> None:
        self.signal_number = 0
        self.patient = False  # whether the run is to be saved first: once it has begun, until a second request
        self._time = -_ECHO_SECONDS
        self._block_start, self._grace = 0.0, math.inf
        self._is_over = False

    @property
    def wants_checkpoint(self) -> bool:
        return bool(self.signal_number) and self.patient

    def raise_if_made(self) -> None:
        if self.signal_number:
            raise KeyboardInterrupt

    @contextmanager
    def interruptible(self, grace: float = _GRACE_SECONDS) -> Iterator[None]:
        """Raises `KeyboardInterrupt` in the block once it has kept a request waiting for `grace` seconds."""
        self._block_start, self._grace = time.monotonic(), grace
        try:
            yield
        finally:
            self._grace = math.inf

    def _handle(self, signal_number: int, frame: FrameType | None) -> None:
        if time.monotonic() - self._time < _ECHO_SECONDS:
            return
        repeated, self.signal_number, self._time = self.signal_number, signal_number, time.monotonic()
        if repeated or not self.patient:
            self.patient = False
            raise KeyboardInterrupt
        with suppress(OSError):  # unbuffered, because the signal may have landed inside a print
            advice = b" Press Ctrl-C again to stop without one." * (signal_number == signal.SIGINT)
            os.write(2, b"\nStopping after a checkpoint." + advice + b"\n")
        # `threading` takes locks, which the code that this handler has interrupted may hold.
        _thread.start_new_thread(self._remind, (threading.get_ident(),))

    def _remind(self, main_thread: int) -> None:
        while not self._is_over:
            if self._is_overdue():
                signal.pthread_kill(main_thread, _REMINDER)
            time.sleep(_REMINDER_SECONDS)

    def _interrupt_if_overdue(self, signal_number: int, frame: FrameType | None) -> None:
        if self._is_overdue():
            self._block_start = time.monotonic()  # An env that swallows the interrupt gets another.
            raise KeyboardInterrupt

    def _is_overdue(self) -> bool:
        return bool(self.signal_number) and time.monotonic() - max(self._time, self._block_start) > self._grace


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Either signal unwinds as `KeyboardInterrupt`, which is all that Ray lets out of a wait. SIGTERM then exits."""
    request, previous = StopRequest(), {}
    if threading.current_thread() is threading.main_thread():
        previous[_REMINDER] = signal.signal(_REMINDER, request._interrupt_if_overdue)
        for number in (signal.SIGINT, signal.SIGTERM):
            previous[number] = signal.signal(number, request._handle)
    try:
        yield request
        request.raise_if_made()  # A run that finished anyway must still stop the program around it.
    except KeyboardInterrupt:
        if request.signal_number == signal.SIGTERM:
            raise SystemExit(128 + signal.SIGTERM) from None
        raise
    finally:
        request._is_over = True
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
