"""Writing down how an env's objects differ from what they were after its first reset.

Every object that the env held then is known by its path, such as `env.curriculum.levels[2]`. A new env that is built
and reset in the same way has the same paths, so an object that hasn't changed, however large, is saved as its path.

A saved state is a line of JSON and then raw bytes. In the JSON, a number, text, a flag or None stands for itself, and
anything else is a list that starts with one of the tags below.
"""

import json
import weakref
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from trouper.arrays import Array
from trouper.envs.state import objects
from trouper.envs.state.kinds import ARRAY, OBJECT_ARRAY, Mutable, Value, builtins_digest, kind_of
from trouper.envs.state.objects import Nature
from trouper.user_code import is_users

OLD = "old"  # an object that the baseline has: its path
NEW = "new"  # any other mutable object: its number
VALUE = "value"  # an immutable one: its class and its parts
VIEW = "view"  # an array that shares another's memory: that array, and its offset, shape, strides and dtype
BYTES = "bytes"  # its start and its length among the raw bytes; or if it is short, its hexadecimal digits
NAMED = "named"  # a class or a function: its name
METHOD = "method"  # its object and its name
UNSAVED = "unsaved"  # the name of its type, and whether it is harmless to leave out

_ATOMS = {type(None), bool, int, float, str}
_LONG = 1000  # items or characters, beyond which a constant is worth a path of its own


@dataclass
class Original:
    """An object as it was after the env's first reset."""

    path: str
    get: Callable[[], Any]  # It is weak where it can be, so that an env can still drop a simulator.
    digest: int | None = None
    is_table: bool = False  # a large container of built-in data, whose items have no paths
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass
class Baseline:
    """The objects of one env, by their ids."""

    roots: dict[str, Any]
    foreign: Collection[int]  # ids of objects that aren't the env's to save
    owns_process: bool  # whether the attributes of the user's modules and classes are its own too
    originals: dict[int, Original] = field(default_factory=dict)

    def find(self, value: Any) -> Original | None:
        original = self.originals.get(id(value))
        return original if original and original.get() is value else None


class Walk:
    """One pass over an env's objects. It fills an empty baseline, or else finds what has changed since."""

    def __init__(self, baseline: Baseline, digests: dict[int, int | None]) -> None:
        """`digests` spares hashing a table again for each env that shares it."""
        self._baseline, self._digests, self._is_first = baseline, digests, not baseline.originals
        self._references: dict[int, list[Any]] = {}
        self._visited: list[Any] = []  # which keeps ids from being reused
        self._waiting: deque[tuple[Any, str, bool]] = deque()
        self._raw = bytearray()
        self._old: dict[str, dict[str, Any]] = {}
        self._new: list[dict[str, Any]] = []
        self.changed: dict[str, Any] = {}  # the baseline's objects that have, by path
        self.hidden: list[str] = []  # the baseline's objects whose state can't be read
        self.outside: list[str] = []
        self.unsaved: set[tuple[str, int]] = set()  # all that may have state and can't be read, each with its id
        for name, root in baseline.roots.items():
            self._refer(root, name, False)
        while self._waiting:
            self._visit(*self._waiting.popleft())

    def packed(self) -> Array:
        outline = {"old": self._old, "new": self._new, "hidden": self.hidden, "outside": self.outside}
        return np.frombuffer(json.dumps(outline).encode() + b"\n" + self._raw, np.uint8)

    def _refer(self, value: Any, path: str, covered: bool) -> Any:
        """What stands for a value in the JSON. It is `covered` inside an object that has a `state_dict`."""
        cls = type(value)
        if cls in _ATOMS and (cls is not str or len(value) <= _LONG):
            return value
        if reference := self._references.get(id(value)):
            return reference
        kind, is_known = kind_of(cls), self._is_first or self._baseline.find(value)
        is_long = issubclass(cls, str | bytes | tuple | frozenset) and len(value) > _LONG
        if not (is_long and is_known):
            if cls is str:
                return value
            if cls is bytes:
                return self._refer_to_bytes(value)
            if isinstance(kind, Value):
                return [VALUE, objects.name_of(cls), *self._refer_to_parts(value, kind.parts(value), path, covered)]
        if kind is ARRAY and (owner := _owner(value)) is not value:
            offset = value.ctypes.data - owner.ctypes.data
            layout = offset, list(value.shape), list(value.strides), value.dtype.str
            return [VIEW, self._refer(owner, f"{path}.base", covered), *layout]
        if self._is_first:
            self._baseline.originals[id(value)] = Original(path, _getter(value))
        if original := self._baseline.find(value):
            reference, path = [OLD, original.path], original.path
        elif objects.nature_of(value) is Nature.DATA and id(value) not in self._baseline.foreign:
            reference = [NEW, len(self._new)]
            self._new.append({"class": objects.name_of(cls), "objects": kind is ARRAY and value.dtype.hasobject})
        else:
            return self._refer_to_other(value, path, covered)
        self._references[id(value)] = reference
        self._visited.append(value)
        self._waiting.append((value, path, covered))
        return reference

    def _refer_to_bytes(self, data: bytes) -> list[Any]:
        if len(data) <= _LONG:  # These are compared with the baseline's, so they must read the same in every pass.
            return [BYTES, data.hex()]
        self._raw += data
        return [BYTES, len(self._raw) - len(data), len(data)]

    def _refer_to_other(self, value: Any, path: str, covered: bool) -> list[Any]:
        """For an object that is neither plain data nor in the baseline."""
        if isinstance(value, type) or (isinstance(value, FunctionType) and "<" not in value.__qualname__):
            return [NAMED, objects.name_of(value)]
        if isinstance(value, np.ufunc) and id(vars(np).get(value.__name__)) == id(value):
            return [NAMED, f"numpy:{value.__name__}"]
        if isinstance(value, MethodType):
            return [METHOD, self._refer(value.__self__, f"{path}.self", covered), value.__name__]
        nature = objects.nature_of(value)
        if nature is Nature.OUTSIDE:
            self.outside.append(path)
        harmless = covered or nature in (Nature.INERT, Nature.OUTSIDE)
        if not harmless:
            self.unsaved.add((f"{path} (a {type(value).__name__})", id(value)))
        return [UNSAVED, type(value).__name__, harmless]

    def _refer_to_parts(self, holder: Any, parts: list[Any], path: str, covered: bool) -> list[Any]:
        types = set(map(type, parts))
        if types <= _ATOMS and (str not in types or len(parts) > _LONG):
            return parts
        is_values = all(cls in _ATOMS or isinstance(kind_of(cls), Value) for cls in types)
        if self._is_first and isinstance(holder, set | frozenset) and not is_values:
            return [None]  # The order of a set differs between processes, so the objects in it can't have paths.
        names: list[Any] = list(range(len(parts)))
        if isinstance(holder, dict):
            for index in range(1, len(parts), 2):
                names[index] = repr(parts[index - 1]) if type(parts[index - 1]) in _ATOMS else f"#{index}"
                names[index - 1] = f"#{index - 1}"
        return [self._refer(part, f"{path}[{name}]", covered) for name, part in zip(names, parts, strict=True)]

    def _visit(self, value: Any, path: str, covered: bool) -> None:
        if id(value) in self._baseline.foreign:
            return
        original, nature = self._baseline.find(value), objects.nature_of(value)
        saved = {} if original else self._new[self._references[id(value)][1]]
        if saves_itself := objects.has_state_dict(value):
            covered = True
        kind = OBJECT_ARRAY if kind_of(type(value)) is ARRAY and value.dtype.hasobject else kind_of(type(value))
        if isinstance(kind, Mutable):
            saved |= self._changed_parts(value, kind, original, path, covered)
        elif isinstance(kind, Value):  # a long tuple
            if builtins_digest(value) is None:
                self._refer_to_parts(value, kind.parts(value), path, covered)
        elif nature is Nature.OUTSIDE:
            self.outside.append(path)
        elif original and not covered and (nature is Nature.HIDDEN or self._table_has_changed(value, original)):
            self.hidden.append(f"{path} (a {type(value).__name__})")
            self.unsaved.add((self.hidden[-1], id(value)))
        for name, inner in objects.referents(value).items():
            self._refer(inner, f"{path}.<{name}>", covered)
        if self._baseline.owns_process and (variables := objects.script_variables(value)):
            self._refer(variables, f"{path}.<globals>", covered)
        if self._has_attributes(value, nature, kind):
            saved |= self._changed_attributes(value, original, path, covered)
        if original and saved:
            self.changed[path] = value
        if saves_itself and not self._is_first:
            saved["state_dict"] = self._refer(value.state_dict(), f"{path}.state_dict()", False)
        if original and saved:
            self._old[path] = saved

    def _has_attributes(self, value: Any, nature: Nature, kind: Value | Mutable | None) -> bool:
        if isinstance(value, type | ModuleType):
            return self._baseline.owns_process and is_users(getattr(value, "__module__", value.__name__))
        return (
            nature in (Nature.DATA, Nature.HIDDEN) and not isinstance(value, np.ndarray) and not isinstance(kind, Value)
        )

    def _table_has_changed(self, value: Any, original: Original) -> bool:
        digest = self._digest(value, objects.table_digest)
        if self._is_first:
            original.digest = digest
        return digest != original.digest

    def _digest(self, value: Any, compute: Callable[[Any], int | None]) -> int | None:
        if id(value) not in self._digests:
            self._digests[id(value)] = compute(value)
        return self._digests[id(value)]

    def _changed_parts(
        self, value: Any, kind: Mutable, original: Original | None, path: str, covered: bool
    ) -> dict[str, Any]:
        digest, parts = None, None
        if original and self._is_first and isinstance(value, list | dict | set) and len(value) > _LONG:
            holds_arrays = isinstance(next(iter(value.values() if isinstance(value, dict) else value)), np.ndarray)
            original.is_table = not holds_arrays and self._digest(value, builtins_digest) is not None
        if original and (kind.digest or original.is_table):
            digest = self._digest(value, kind.digest or builtins_digest)
        elif original and kind.make and kind is not OBJECT_ARRAY:  # Its parts are numbers, text and bytes.
            digest = builtins_digest(kind.parts(value))
        else:
            parts = self._refer_to_parts(value, kind.parts(value), path, covered)
            digest = builtins_digest(parts) if original else None
        if original and self._is_first:
            original.digest = digest
        if original and digest == original.digest:
            return {}
        return {"parts": self._refer_to_parts(value, kind.parts(value), path, covered) if parts is None else parts}

    def _changed_attributes(self, value: Any, original: Original | None, path: str, covered: bool) -> dict[str, Any]:
        """One that is as it was is left out, since it may be right only in its own process, as a handle's number is."""
        now = {
            name: self._refer(inner, f"{path}.{name}", covered) for name, inner in objects.attributes_of(value).items()
        }
        if original and self._is_first:
            original.attributes = now
            return {}
        before = original.attributes if original else {}
        changes = {
            "attributes": {name: new for name, new in now.items() if name not in before or _differ(new, before[name])},
            "deleted": sorted(before.keys() - now.keys()),
        }
        return {key: change for key, change in changes.items() if change}


def _differ(new: Any, old: Any) -> bool:
    """It tells 1 from 1.0 and True, and takes NaN to equal itself."""
    return new is not old and repr(new) != repr(old)


def _owner(values: Array) -> Array:
    """The array whose memory this one views. It is the array itself where a view can't be described."""
    owner = values
    while isinstance(base := getattr(owner.base, "base", None) if _is_strided(owner) else owner.base, np.ndarray):
        owner = base
    plain = type(owner) in (np.ndarray, np.memmap) and not owner.dtype.hasobject and not values.dtype.names
    return owner if plain and owner.flags.forc and values.size else values


def _is_strided(values: Array) -> bool:
    """`sliding_window_view` and `as_strided` put an object of their own between a view and its array."""
    return type(values.base).__name__ == "DummyArray"


def _getter(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value
