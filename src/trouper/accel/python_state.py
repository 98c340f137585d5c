"""Watching the Python values that a recorded function can reach, since its recording holds them as constants."""

import copy
import logging
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from operator import attrgetter, is_
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from pydantic import BaseModel
from torch import Tensor

from trouper.devices.recording import Unrecordable
from trouper.user_code import UserCode, is_third_party

_MOST_OBJECTS = 200_000
_CONSTANTS = (type(None), bool, int, float, str, bytes, range, np.generic, logging.Logger)
_requires_grad = attrgetter("requires_grad")


class Unwatched:
    """The base of an object whose own state has no effect on what a function computes."""


class PythonState:
    """A snapshot of everything that can be reached from some objects: attributes, containers, closures and globals.

    Of a module, or of a class with no instance among those, it follows only the names that the code mentions. The
    rest may belong to an env, which shares the process on some numbers of actors and not on others.

    Raises:
        Unrecordable: They reach something whose changes can't be seen or undone.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.tensors: list[Tensor] = []
        self.torch_generators: list[torch.Generator] = []
        self._containers: dict[int, tuple[Any, Any]] = {}  # each with a copy, like the next four
        self._classes: dict[type, dict[str, Any]] = {}
        self._cells: list[tuple[CellType, Any]] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._generators: list[tuple[Any, Any]] = [(own, _state_of(own)) for own in (random, np.random)]
        self._names: set[str] = set()  # that the code mentions
        self._namespaces: list[Any] = []
        self._attributes: set[int] = set()  # the ids of objects' and modules' own dicts
        self._walk(list(roots))
        self._sized = [own for own, _ in self._containers.values()] + [vars(own) for own in self._classes]
        # An object's attributes can't be renamed in passing, and leaving out their names halves the work.
        self._views = [
            view for own in self._sized if own for view in _views_of(own)[: 1 if id(own) in self._attributes else 2]
        ]
        self._items, self._numbers = list(chain.from_iterable(self._views)), self._read_numbers()
        self._flags = list(map(_requires_grad, self.tensors))

    def is_unchanged(self) -> bool:
        """It is quick enough to ask at every call. The generators are left to `has_drawn`."""
        return (
            self._read_numbers() == self._numbers
            and list(map(_requires_grad, self.tensors)) == self._flags
            and all(map(is_, chain.from_iterable(self._views), self._items))
            and all(cell.cell_contents is before for cell, before in self._cells)
        )

    def has_drawn(self) -> bool:
        """Whether any generator of Python's or NumPy's has moved on."""
        return any(not _same(_state_of(generator), before) for generator, before in self._generators)

    def restore(self) -> None:
        for container, before in self._containers.values():
            items, old_items = (chain.from_iterable(_views_of(own)) for own in (container, before))
            if len(container) != len(before) or not all(map(is_, items, old_items)):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(before)
        for kind, attributes in self._classes.items():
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
        for tensor, flag in zip(self.tensors, self._flags, strict=True):
            if tensor.requires_grad != flag:
                tensor.requires_grad_(flag)
        for generator, before in self._generators:
            _set_state(generator, before)

    def _read_numbers(self) -> list[int]:
        digests = [xxhash.xxh3_64_intdigest(array.tobytes()) for array, _ in self._arrays]
        return [*map(len, self._sized), *map(Tensor.data_ptr, self.tensors), *digests]

    def _walk(self, unvisited: list[Any]) -> None:
        seen = dict[int, Any]()
        while unvisited:
            while unvisited:
                value = unvisited.pop()
                if not isinstance(value, _CONSTANTS) and id(value) not in seen:
                    seen[id(value)] = value
                    unvisited += self._watch(value)
                if len(seen) > _MOST_OBJECTS:
                    raise Unrecordable("it can reach too many Python objects to watch")
            # A function may import a module by any name that it mentions.
            named = (own[name] for own in (*self._namespaces, sys.modules) for name in self._names & own.keys())
            unvisited = [value for value in named if not isinstance(value, _CONSTANTS) and id(value) not in seen]

    def _watch(self, value: Any) -> Iterable[Any]:
        """Notes what can change in a value, and gives the further values that it leads to."""
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, dict | list | set | deque):
            self._containers[id(value)] = value, copy.copy(value)
            return _views_of(value)[0]
        elif isinstance(value, tuple | frozenset):
            return value
        elif isinstance(value, np.ndarray):
            self._arrays.append((value, value.copy()))
        elif isinstance(value, torch.Generator):
            self.torch_generators.append(value)
        elif isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
            self._generators.append((value, _state_of(value)))
        elif isinstance(value, ModuleType):
            if is_third_party(value.__name__):
                self._watch_namespace(vars(value))
        elif isinstance(value, type):
            return self._watch_class(value)
        elif isinstance(value, FunctionType | MethodType | partial | property | staticmethod | classmethod):
            return self._watch_function(value)
        elif not (isinstance(value, Unwatched | UserCode) or _is_frozen(value)):
            return self._watch_instance(value)
        return ()

    def _watch_instance(self, value: Any) -> Iterable[Any]:
        kinds = [kind for kind in type(value).__mro__ if is_third_party(kind.__module__)]
        if isinstance(value, Iterator) or any(vars(kind).get("__slots__") for kind in kinds):
            raise Unrecordable(f"it can reach a {type(value).__name__}, whose changes can't be seen")
        attributes = getattr(value, "__dict__", None)
        self._attributes.add(id(attributes))
        # A library's code may call any of its methods, as a module's `forward` is called.
        return attributes, *kinds, *(own for kind in kinds for own in vars(kind).values())

    def _watch_class(self, kind: type) -> Iterable[Any]:
        if not is_third_party(kind.__module__):
            return ()
        self._classes[kind] = dict(vars(kind))
        self._namespaces.append(vars(kind))
        return *kind.__bases__, *(vars(kind).get(name) for name in ("__init__", "__call__", "forward", "backward"))

    def _watch_function(self, code: Any) -> Iterable[Any]:
        if isinstance(code, partial):
            return code.func, code.args, code.keywords
        if isinstance(code, property):
            return (code.fget,)
        if isinstance(code, MethodType | staticmethod | classmethod):
            return code.__func__, getattr(code, "__self__", None)
        if not is_third_party(code.__globals__.get("__name__")):
            return (getattr(code, "__wrapped__", None),)
        cells = [(cell, cell.cell_contents) for cell in code.__closure__ or () if _is_filled(cell)]
        self._cells += cells
        self._names |= _names_in(code.__code__)
        self._watch_namespace(code.__globals__)
        return *(value for _, value in cells), code.__defaults__, code.__kwdefaults__, vars(code)

    def _watch_namespace(self, namespace: dict[str, Any]) -> None:
        if id(namespace) not in self._containers:
            self._containers[id(namespace)] = namespace, dict(namespace)
            self._namespaces.append(namespace)
            self._attributes.add(id(namespace))


def _views_of(container: Any) -> list[Iterable[Any]]:
    """Gives live views of its values, and of any keys."""
    return [container.values(), container.keys()] if isinstance(container, dict | MappingProxyType) else [container]


def _is_filled(cell: CellType) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True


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
