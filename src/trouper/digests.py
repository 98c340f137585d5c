"""Digests of the user's Python objects, which are the same in every process that has the same code and data.

They stand in for a file's hash where there is no file, as in a notebook.
"""

import dis
import random
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

import gymnasium
import numpy as np
from xxhash import xxh3_64

from trouper.arrays import as_array, is_tensor
from trouper.user_code import is_users

_ATOMS = (type(None), bool, int, float, complex, str, bytes, np.generic, range)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_DEFINITIONS = (type, FunctionType, ModuleType)
_SET_OPERATIONS = {"BUILD_SET", "SET_ADD"}


@dataclass(frozen=True)
class Digest:
    hash: str
    words: frozenset[str]  # the names and attributes that its code uses, with "set" if it builds one
    variables: frozenset[str]  # the names of the modules' variables that its code reads
    mutables: dict[int, Any]  # the objects and the user's classes that it leads to, by their ids


def digest_of(value: Any, with_variables: bool = True, with_closures: bool = True) -> Digest:
    """It follows the user's classes and functions, and what those refer to. A library's count by their names.

    Without `with_variables`, it leaves out what they refer to that can change in place, such as a list.
    """
    hashed, words, variables, waiting, seen = xxh3_64(), set[str](), set[str](), [value], dict[int, Any]()
    while waiting:
        part = waiting.pop()
        if not isinstance(part, (*_ATOMS, tuple, CodeType)):  # Whether two of those are one object is chance.
            if id(part) in seen:
                hashed.update(b"seen")
                continue
            seen[id(part)] = part  # which keeps its id from being reused
        if isinstance(part, CodeType):
            words |= set(part.co_names)
            if any(each.opname in _SET_OPERATIONS for each in _instructions(part)):
                words.add("set")
        if isinstance(part, FunctionType) and is_users(part.__module__):
            names = (name for name, _ in _globals_of(part.__code__) if name in part.__globals__)
            variables |= {name for name in names if not isinstance(part.__globals__[name], _DEFINITIONS)}
        text, inner = _contents(part, with_closures)
        if not with_variables and isinstance(part, _DEFINITIONS):
            inner = [each for each in inner if isinstance(each, (*_ATOMS, *_DEFINITIONS, tuple, CodeType))]
        hashed.update(text + b"/%d/" % len(inner))
        waiting += inner
    mutables = {key: part for key, part in seen.items() if _is_mutable(part)}
    return Digest(hashed.hexdigest(), frozenset(words), frozenset(variables), mutables)


def _is_mutable(value: Any) -> bool:
    return is_users(value.__module__) if isinstance(value, type) else not isinstance(value, FunctionType | ModuleType)


def _contents(value: Any, with_closures: bool) -> tuple[bytes, list[Any]]:
    """Gives a value's own bytes, and the values inside it."""
    kind = type(value).__qualname__.encode()
    if isinstance(value, bytes):
        return value, []
    if isinstance(value, (*_ATOMS, gymnasium.Space)):
        return repr(value).encode(errors="replace"), []
    if isinstance(value, np.ndarray) or is_tensor(value):
        array = as_array(value)
        layout = f"{array.dtype}{array.shape}".encode()
        return (layout, list(array.flat)) if array.dtype.hasobject else (layout + array.tobytes(), [])
    if isinstance(value, list | tuple):
        return kind, list(value)
    if isinstance(value, set | frozenset):
        return kind, sorted(digest_of(item).hash if isinstance(item, (*_ATOMS, tuple)) else "" for item in value)
    if isinstance(value, Mapping):
        return kind, [part for pair in value.items() for part in pair]
    if isinstance(value, CodeType):
        return value.co_code, [value.co_names, value.co_consts]
    if isinstance(value, _DEFINITIONS):
        is_own = not isinstance(value, ModuleType) and is_users(value.__module__)
        return getattr(value, "__name__", "").encode(), list(_used_by(value, with_closures)) if is_own else []
    with suppress(Exception):  # A lock or a connection has no contents to read.
        if not isinstance(value, _GENERATORS):
            _, *parts = value.__reduce_ex__(4)
            return kind, [type(value), *(list(part) if isinstance(part, Iterator) else part for part in parts)]
    return kind, []


def _used_by(definition: Any, with_closures: bool) -> Iterator[Any]:
    if isinstance(definition, type):
        yield from definition.__bases__
        for name, member in vars(definition).items():
            if (unwrapped := _function_of(member)) is not member or isinstance(member, FunctionType):
                yield from (name, unwrapped)
            elif not name.startswith(("__", "_abc_")):
                yield from (name, member)
        return
    code = definition.__code__
    yield from (code, definition.__defaults__, definition.__kwdefaults__)
    # A variable that it assigns to is its state, and no part of its definition.
    assigned = {each.argval for each in _instructions(code) if each.opname == "STORE_DEREF"}
    for name, cell in zip(code.co_freevars, definition.__closure__ or (), strict=True):
        if with_closures and name not in assigned:
            with suppress(ValueError):  # Its variable has no value yet.
                yield _function_of(cell.cell_contents)
    for name, attribute in _globals_of(code):
        if name in definition.__globals__:
            value = definition.__globals__[name]
            # Of parsed arguments and the like, only the attributes that it reads count.
            attributes = {} if isinstance(value, _DEFINITIONS) else getattr(value, "__dict__", {})
            yield _function_of(attributes.get(attribute, value))


def _function_of(value: Any) -> Any:
    """Takes off a decorator that makes an object of a function."""
    if isinstance(value, property | cached_property):
        return value.fget if isinstance(value, property) else value.func
    return value if isinstance(value, _DEFINITIONS) else getattr(value, "__wrapped__", value)


def _globals_of(code: CodeType) -> Iterator[tuple[str, str]]:
    """Gives the name of each global that it reads, with that of the attribute that it takes from it, if any."""
    for each, following in pairwise(_instructions(code)):
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield each.argval, following.argval if following.opname == "LOAD_ATTR" else ""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_of(constant)


@lru_cache(maxsize=4096)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))
