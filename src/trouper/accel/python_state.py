"""Watching the Python values that a recorded function can reach, since its recording holds them as constants."""

import copy
import logging
import random
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from operator import is_
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
from pydantic import BaseModel
from torch import Tensor

from trouper.devices.recording import Unrecordable
from trouper.user_code import is_users

_MOST_OBJECTS, _LARGEST_ARRAY_BYTES = 50_000, 2**16
_CONSTANTS = (type(None), bool, int, float, str, bytes, range, np.generic, logging.Logger)


class Unwatched:
    """The base of an object whose own state has no effect on what a function computes."""


class PythonState:
    """A snapshot of everything that can be reached from some objects: attributes, containers, closures and globals.

    Raises:
        Unrecordable: They reach something whose changes can't be seen or undone.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self._containers: list[tuple[Any, Any]] = []  # each with a copy, like the next three
        self._classes: list[tuple[type, dict[str, Any]]] = []
        self._cells: list[tuple[CellType, Any]] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._generators: list[tuple[Any, Any]] = [(own, _state_of(own)) for own in (random, np.random)]
        self._tensors: list[Tensor] = []
        seen, unvisited = dict[int, Any](), list(roots)
        while unvisited:
            value = unvisited.pop()
            if not isinstance(value, _CONSTANTS) and id(value) not in seen:
                seen[id(value)] = value
                unvisited += self._watch(value)
            if len(seen) + len(unvisited) > _MOST_OBJECTS:
                raise Unrecordable("it can reach too many Python objects to watch")
        self._sized = [own for own, _ in self._containers] + [vars(own) for own, _ in self._classes]
        self._views = [own.values() if isinstance(own, dict | MappingProxyType) else own for own in self._sized if own]
        self._items, self._numbers = list(chain.from_iterable(self._views)), self._read_numbers()

    def is_unchanged(self) -> bool:
        """It is quick enough to ask at every call. The generators are left to `has_drawn`."""
        return (
            self._read_numbers() == self._numbers
            and all(map(is_, chain.from_iterable(self._views), self._items))
            and all(cell.cell_contents is before for cell, before in self._cells)
            and all(array.tobytes() == before.tobytes() for array, before in self._arrays)
        )

    def has_drawn(self) -> bool:
        """Whether any generator of Python's or NumPy's has moved on."""
        return any(not _same(_state_of(generator), before) for generator, before in self._generators)

    def restore(self) -> None:
        for container, before in self._containers:
            if len(container) != len(before) or not all(map(is_, _values(container), _values(before))):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(before)
        for kind, attributes in self._classes:
            for name in vars(kind).keys() - attributes.keys():
                delattr(kind, name)
            for name, value in attributes.items():
                if vars(kind).get(name) is not value:
                    setattr(kind, name, value)
        for cell, before in self._cells:
            cell.cell_contents = before
        for array, before in self._arrays:
            if array.flags.writeable:
                array[...] = before
        for generator, before in self._generators:
            _set_state(generator, before)

    def _read_numbers(self) -> list[int]:
        return [*map(len, self._sized), *map(Tensor.data_ptr, self._tensors), *map(_requires_grad, self._tensors)]

    def _watch(self, value: Any) -> Iterable[Any]:
        """Notes what can change in a value, and gives the further values that it leads to."""
        if isinstance(value, Tensor):
            self._tensors.append(value)
        elif isinstance(value, dict | list | set | deque):
            self._containers.append((value, copy.copy(value)))
            return _values(value)
        elif isinstance(value, tuple | frozenset):
            return value
        elif isinstance(value, np.ndarray):
            if value.nbytes > _LARGEST_ARRAY_BYTES:
                raise Unrecordable("it can reach a large NumPy array, which a tensor could replace")
            self._arrays.append((value, value.copy()))
        elif isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
            self._generators.append((value, _state_of(value)))
        elif isinstance(value, type | FunctionType | MethodType | partial | property | staticmethod | classmethod):
            return self._watch_code(value)
        elif isinstance(value, Iterator) or (is_users(type(value).__module__) and hasattr(value, "__slots__")):
            raise Unrecordable(f"it can reach a {type(value).__name__}, whose changes can't be seen")
        elif not (isinstance(value, Unwatched | ModuleType) or _is_frozen(value)):
            return getattr(value, "__dict__", None), type(value)
        return ()

    def _watch_code(self, code: Any) -> Iterable[Any]:
        """Only the user's classes and functions are followed, and only to the globals that they name."""
        if isinstance(code, partial):
            return code.func, code.args, code.keywords
        if isinstance(code, property):
            return (code.fget,)
        if isinstance(code, MethodType | staticmethod | classmethod):
            return code.__func__, getattr(code, "__self__", None)
        if not is_users(code.__module__):
            return (getattr(code, "__wrapped__", None),) if isinstance(code, FunctionType) else ()
        if isinstance(code, type):
            self._classes.append((code, dict(vars(code))))
            return *vars(code).values(), *code.__bases__
        cells = [(cell, cell.cell_contents) for cell in code.__closure__ or () if cell != CellType()]
        self._cells += cells
        names, found, namespaces = _names_in(code.__code__), [value for _, value in cells], [code.__globals__]
        for namespace in namespaces:
            if not any(namespace is known for known, _ in self._containers):
                self._containers.append((namespace, dict(namespace)))
            for value in (namespace[name] for name in names & namespace.keys()):
                found.append(value)
                is_module = isinstance(value, ModuleType) and is_users(value.__name__)
                if is_module and not any(vars(value) is known for known in namespaces):
                    namespaces.append(vars(value))
        return *found, code.__defaults__, code.__kwdefaults__, vars(code)


def _requires_grad(tensor: Tensor) -> bool:
    return tensor.requires_grad


def _values(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _is_frozen(value: Any) -> bool:
    return isinstance(value, BaseModel) and bool(value.model_config.get("frozen"))


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return all(_same(value, second[key]) for key, value in first.items())
    return bool(np.array_equal(first, second) if isinstance(first, np.ndarray) else first == second)
