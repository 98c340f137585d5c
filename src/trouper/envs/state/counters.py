"""Counts that the user's modules and classes hold, which every copy of an env in a process shares."""

import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from trouper.envs.state.objects import attributes_of, script_variables, set_attribute
from trouper.user_code import is_users

_FACTOR, _MOST_ADDED = 10**6, 10**6
_DEPTH, _MOST_ITEMS = 5, 100


class _Count(NamedTuple):
    place: tuple[int, Any]  # the id of what holds it, and its name or key there
    value: float
    write: Callable[[Any], None]


class SharedCounters:
    """A count is a number, the length of a list, or an `itertools.count`. It notes their values when it is made."""

    def __init__(self, creator: Any) -> None:
        """`creator` is the env's class or factory, which leads to the variables of a script that defined it."""
        self._creator = creator
        self._before = {count.place: count.value for count in self._counts()}

    @contextmanager
    def advanced(self) -> Iterator[bool]:
        """For a while, moves each that has changed since a million times as far. Says whether there are any."""
        changed = {own.place: own for own in self._counts() if self._before.get(own.place, own.value) != own.value}
        with ExitStack() as exits:
            for place, value, write in changed.values():
                write(value + (value - self._before[place]) * _FACTOR)
                exits.callback(write, value)
            yield bool(changed)

    def _counts(self) -> Iterator[_Count]:
        modules = [module for name, module in list(sys.modules.items()) if is_users(name) and name != "__main__"]
        for root in (*modules, self._creator):
            yield from _counts_in(root, _DEPTH)


def _counts_in(holder: Any, depth: int) -> Iterator[_Count]:
    items: dict[Any, Any]
    write: Callable[[Any, Any], None]
    holder = script_variables(holder) or holder
    if isinstance(holder, list | deque):
        yield _Count((id(holder), "length"), len(holder), partial(_resize, holder))
    if isinstance(holder, dict | list) and len(holder) <= _MOST_ITEMS:
        items, write = dict(holder if isinstance(holder, dict) else enumerate(holder)), holder.__setitem__
    elif is_users(holder.__name__ if isinstance(holder, ModuleType) else _class_of(holder).__module__):
        items, write = attributes_of(holder), partial(set_attribute, holder)
    else:
        return
    for key, value in items.items():
        if type(value) in (int, float):
            yield _Count((id(holder), key), value, partial(write, key))
        elif type(value) is itertools.count and (start := repr(value)[len("count(") : -1]).isdecimal():
            yield _Count((id(holder), key), int(start), partial(_restart, write, key))
        elif depth and not isinstance(value, ModuleType):
            yield from _counts_in(value, depth - 1)


def _resize(items: list[Any] | deque[Any], length: int) -> None:
    """It grows by repeating its items."""
    items.extend(itertools.islice(itertools.cycle(list(items)), min(max(0, length - len(items)), _MOST_ADDED)))
    while len(items) > max(0, length):
        items.pop()


def _restart(write: Callable[[Any, Any], None], key: Any, start: int) -> None:
    write(key, itertools.count(start))


def _class_of(value: Any) -> type:
    return value if isinstance(value, type) else type(value)
