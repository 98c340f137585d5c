"""Bringing an env back to where it was, by giving it the same seed and actions."""

from collections.abc import Callable

_ATTEMPTS = 3


def replayed(begin: Callable[[], None], arrives: Callable[[], bool]) -> str:
    """Says why that failed, if it did. `arrives` takes the steps, and says whether they led to the same place.

    An exception on the way may be a passing fault, or the env may have taken another course and refuse an action.
    """
    for _ in range(_ATTEMPTS):
        begin()
        try:
            return "" if arrives() else "the same seed and actions gave a different episode"
        except Exception as error:
            last = f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]:.200}"
    return f"the same seed and actions made the env raise an exception {_ATTEMPTS} times ({last})"
