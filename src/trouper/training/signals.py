"""Ctrl-C and SIGTERM, held back until the run can be saved."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

_ECHO_SECONDS = 1.0  # `timeout` and launchers deliver one request twice: to the process and to its group


class StopRequest:
    def __init__(self) -> None:
        self.signal_number = 0
        self.patient = False  # until there is something to save
        self._time = -_ECHO_SECONDS

    def raise_if_made(self) -> None:
        if self.signal_number:
            raise KeyboardInterrupt

    def _handle(self, signal_number: int, frame: FrameType | None) -> None:
        if time.monotonic() - self._time < _ECHO_SECONDS:
            return
        repeated, self.signal_number, self._time = self.signal_number, signal_number, time.monotonic()
        if repeated or not self.patient:
            raise KeyboardInterrupt
        with suppress(OSError):  # unbuffered, because the signal may have landed inside a print
            advice = b" Press Ctrl-C again to stop without one." * (signal_number == signal.SIGINT)
            os.write(2, b"\nStopping after a checkpoint." + advice + b"\n")


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Either signal unwinds as `KeyboardInterrupt`, which is all that Ray lets out of a wait. SIGTERM then exits."""
    request = StopRequest()
    wanted = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, request._handle) for number in wanted}
    try:
        yield request
        request.raise_if_made()  # A run that finished anyway must still stop the program around it.
    except KeyboardInterrupt:
        if request.signal_number == signal.SIGTERM:
            raise SystemExit(128 + signal.SIGTERM) from None
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
