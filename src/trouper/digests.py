"""Digests of the user's Python objects, which are the same in every process that has the same code and data.

They stand in for a file's hash where there is no file, as in a notebook.
"""

import dis
import random
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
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


def digest_of(value: Any, with_variables: bool = True) -> Digest:
    """It follows the user's classes and functions, and what those refer to. A library's count by their names.

    Without `with_variables`, it leaves out what they refer to that can change in place, such as a list.
    """
    hashed, words, waiting, seen = xxh3_64(), set[str](), [value], dict[int, Any]()
    while waiting:
        part = waiting.pop()
        if not isinstance(part, (*_ATOMS, tuple, CodeType)):  # Whether two of those are one object is chance.
            if id(part) in seen:
                hashed.update(b"seen")
                continue
            seen[id(part)] = part  # which keeps its id from being reused
        if isinstance(part, CodeType):
            builds_a_set = any(each.opname in _SET_OPERATIONS for each in dis.get_instructions(part))
            words |= {*part.co_names, *["set"] * builds_a_set}
        text, inner = _contents(part)
        if not with_variables and isinstance(part, _DEFINITIONS):
            inner = [each for each in inner if isinstance(each, (*_ATOMS, *_DEFINITIONS, tuple, CodeType))]
        hashed.update(text + b"/%d/" % len(inner))
        waiting += inner
    return Digest(hashed.hexdigest(), frozenset(words))


def _contents(value: Any) -> tuple[bytes, list[Any]]:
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
        return getattr(value, "__name__", "").encode(), list(_used_by(value)) if is_own else []
    with suppress(Exception):  # A lock or a connection has no contents to read.
        if not isinstance(value, _GENERATORS):
            _, *parts = value.__reduce_ex__(4)
            return kind, [type(value), *(list(part) if isinstance(part, Iterator) else part for part in parts)]
    return kind, []


def _used_by(definition: Any) -> Iterator[Any]:
    if isinstance(definition, type):
        yield from definition.__bases__
        for name, member in vars(definition).items():
            if (unwrapped := _function_of(member)) is not member or isinstance(member, FunctionType):
                yield from (name, unwrapped)
            elif not name.startswith(("__", "_abc_")):
                yield from (name, member)
        return
    yield from (definition.__code__, definition.__defaults__, definition.__kwdefaults__)
    for cell in definition.__closure__ or ():
        with suppress(ValueError):  # Its variable has no value yet.
            yield _function_of(cell.cell_contents)
    variables = definition.__globals__
    yield from (_function_of(variables[name]) for name in _globals_of(definition.__code__) if name in variables)


def _function_of(value: Any) -> Any:
    """Takes off a decorator that makes an object of a function."""
    if isinstance(value, property | cached_property):
        return value.fget if isinstance(value, property) else value.func
    return value if isinstance(value, _DEFINITIONS) else getattr(value, "__wrapped__", value)


def _globals_of(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_of(constant)
