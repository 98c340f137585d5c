"""Numbers that the user's modules and classes hold, which every copy of an env in a process shares."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from trouper.envs.state.objects import attributes_of, set_attribute
from trouper.user_code import is_users

_FACTOR = 10**6
_DEPTH, _MOST_ITEMS = 4, 100

_Place = tuple[int, Any]  # the id of what holds a number, and its name or key there


class SharedCounters:
    """It notes their values when it is made."""

    def __init__(self) -> None:
        self._before = {place: value for place, value, _ in _all_numbers()}

    @contextmanager
    def advanced(self) -> Iterator[bool]:
        """For a while, moves each that has changed since a million times as far. Says whether there are any."""
        changed = [found for found in _all_numbers() if self._before.get(found[0], found[1]) != found[1]]
        for place, value, write in changed:
            write(value + (value - self._before[place]) * _FACTOR)
        yield bool(changed)
        for _, value, write in changed:
            write(value)


def _all_numbers() -> Iterator[tuple[_Place, float, Callable[[float], None]]]:
    for name, module in list(sys.modules.items()):
        if is_users(name) and name != "__main__":
            yield from _numbers(module, _DEPTH)


def _numbers(holder: Any, depth: int) -> Iterator[tuple[_Place, float, Callable[[float], None]]]:
    items: dict[Any, Any]
    write: Callable[[Any, float], None]
    if isinstance(holder, dict | list) and len(holder) <= _MOST_ITEMS:
        items, write = dict(holder if isinstance(holder, dict) else enumerate(holder)), holder.__setitem__
    elif is_users(holder.__name__ if isinstance(holder, ModuleType) else _class_of(holder).__module__):
        items, write = attributes_of(holder), partial(set_attribute, holder)
    else:
        return
    for key, value in items.items():
        if type(value) in (int, float):
            yield (id(holder), key), value, partial(write, key)
        elif depth and not isinstance(value, ModuleType):
            yield from _numbers(value, depth - 1)


def _class_of(value: Any) -> type:
    return value if isinstance(value, type) else type(value)
