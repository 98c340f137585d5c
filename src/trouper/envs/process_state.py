"""Keeping an env's `chdir` and signal handlers from affecting the rest of its process."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def stop_handlers() -> list[Any]:
    return [signal.getsignal(number) for number in _STOP_SIGNALS]


class ProcessState:
    """The working folder that an env has chosen. It starts as the process's own, in whichever process that is."""

    def __init__(self) -> None:
        self._folder: str | None = None
        self._is_active = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ProcessState, ()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Runs the env's code in its folder, and then puts back our folder and our handlers of Ctrl-C and SIGTERM."""
        if self._is_active:
            yield
            return
        ours, handlers, self._is_active = os.getcwd(), stop_handlers(), True
        try:
            if self._folder:
                with suppress(FileNotFoundError):  # It may have been a temporary folder of a copy that is closed.
                    os.chdir(self._folder)
            yield
        finally:
            self._is_active, self._folder = False, None
            with suppress(FileNotFoundError):
                self._folder = None if os.getcwd() == ours else os.getcwd()
            os.chdir(ours)
            for number, before, now in zip(_STOP_SIGNALS, handlers, stop_handlers(), strict=True):
                if now is not before:
                    signal.signal(number, signal.SIG_DFL if before is None else before)
