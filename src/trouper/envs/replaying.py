"""Bringing an env back to where it was, by giving it the same seed and actions."""

from collections.abc import Callable

ATTEMPTS = 3
"""An exception on the way may be a passing fault, or the env may have taken another course and refuse an action."""

DIFFERENT = "the same seed and actions gave a different episode"


def replayed(begin: Callable[[], None], arrives: Callable[[], bool]) -> str:
    """For an env that can't be built again. `arrives` takes the steps, and says whether they led to the same place.

    It gives the reason why the replay failed, if it did.
    """
    for _ in range(ATTEMPTS):
        begin()
        try:
            return "" if arrives() else DIFFERENT
        except Exception as error:
            problem = describe_exception(error)
    return problem


def describe_exception(error: Exception) -> str:
    last_line = str(error).strip().rpartition("\n")[2]
    return (
        f"the same seed and actions made the env raise an exception {ATTEMPTS} times "
        f"({type(error).__name__}: {last_line:.200})"
    )
