"""Applying a saved state to a new env that has been built and reset as the saved one first was.

A checkpoint may be a stranger's. So nothing is imported, the only objects that are made are plain data or of the
env's own packages, and the only functions that can be named are the user's own and a few harmless ones.
"""

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from trouper.arrays import Array
from trouper.envs.state import objects
from trouper.envs.state.kinds import ARRAY, OBJECT_ARRAY, Mutable, Value, kind_of
from trouper.envs.state.objects import Nature
from trouper.envs.state.saving import BYTES, METHOD, NAMED, NEW, OLD, UNSAVED, VALUE, VIEW, Baseline
from trouper.user_code import is_users

# A defaultdict's usual factories, and NumPy's element-wise functions.
_HARMLESS = {
    **{objects.name_of(cls): cls for cls in (int, float, bool, str, list, dict, set)},
    **{f"numpy:{name}": function for name, function in vars(np).items() if isinstance(function, np.ufunc)},
}
_ABSENT = object()


class _Unavailable(Exception):
    """A saved object can't be made again."""

    def __init__(self, what: str, harmless: bool = False) -> None:
        self.what, self.harmless = what, harmless


@dataclass(frozen=True)
class _StandIn:
    """What the new env has of its own in the place of an object that can't be made again."""

    label: str
    value: Any
    read: Callable[[], Any]  # what is in that place now


class Loading:
    """Making one applies the state."""

    def __init__(self, baseline: Baseline, saved: Array) -> None:
        line, _, self._raw = saved.tobytes().partition(b"\n")
        outline = json.loads(line)
        self.outside: list[str] = outline["outside"]
        self._lost: list[str] = outline["hidden"]
        self._stand_ins: list[_StandIn] = []
        alive = {original.path: original.get() for original in baseline.originals.values()}
        self._old = {path: value for path, value in alive.items() if value is not None}
        self._classes = {objects.name_of(type(value)): type(value) for value in self._old.values()}
        self._packages = {cls.__module__.partition(".")[0] for cls in self._classes.values()}
        self._packages -= {"trouper", *sys.stdlib_module_names}
        self._new = [self._begin(node) for node in outline["new"]]
        self._find_unavailable(outline["new"])
        self._apply(outline["new"], outline["old"])

    def lost(self) -> list[str]:
        """Call it after the replay. What the env has replaced since was only part of an episode, and isn't missed."""
        return self._lost + [stand_in.label for stand_in in self._stand_ins if stand_in.read() is stand_in.value]

    def _apply(self, new: list[dict[str, Any]], old: dict[str, dict[str, Any]]) -> None:
        self._lost += [path for path in old if path not in self._old]
        made = [(value, node, "") for value, node in zip(self._new, new, strict=True)]
        nodes = [entry for entry in reversed(made) if not isinstance(entry[0], _Unavailable)]
        nodes += [(self._old[path], node, path) for path, node in old.items() if path in self._old]
        for value, node, path in nodes:  # first, since the hash of a key may depend on them
            self._set_attributes(value, node, path)
        for value, node, path in nodes:
            if "parts" in node:
                self._fill(value, node["parts"], path)
        for value, node, path in nodes:
            if "state_dict" in node:
                try:
                    value.load_state_dict(self._decode(node["state_dict"]))
                except _Unavailable as unavailable:
                    self._lost.append(f"{path}.state_dict() (which holds {unavailable.what})")

    def _begin(self, node: dict[str, Any]) -> Any:
        """A new object, which is still empty if it can hold others."""
        try:
            cls = self._class(node["class"])
        except _Unavailable as unavailable:
            return unavailable
        kind = OBJECT_ARRAY if node["objects"] else kind_of(cls)
        if isinstance(kind, Mutable) and kind.make:
            parts = node["parts"][:1] if node["objects"] else node["parts"]
            return kind.make(cls, [self._decode(part) for part in parts])
        native = next(base for base in cls.__mro__ if not hasattr(base.__new__, "__code__"))
        return native.__new__(cls)  # The class's own `__new__` may need arguments.

    def _class(self, name: str) -> Any:
        cls = self._classes.get(name) or objects.find_loaded(name)
        if isinstance(cls, type):
            package = cls.__module__.partition(".")[0]
            is_own = package in self._packages or is_users(cls.__module__) or cls is SimpleNamespace
            if kind_of(cls) or (is_own and objects.nature_of_type(cls) is Nature.DATA and not hasattr(cls, "__del__")):
                return cls
        raise _Unavailable(f"a {name.rpartition(':')[2]}")

    def _find_unavailable(self, nodes: list[dict[str, Any]]) -> None:
        """An object that lacks a part is not made at all."""
        found = True
        while found:
            found = False
            for number, node in reversed(list(enumerate(nodes))):
                if not isinstance(self._new[number], _Unavailable):
                    try:
                        self._check(self._new[number], node)
                    except _Unavailable as unavailable:
                        self._new[number], found = _Unavailable(unavailable.what), True

    def _check(self, value: Any, node: dict[str, Any]) -> None:
        for reference in (*node.get("parts", ()), *node.get("attributes", {}).values()):
            for inner in _within(reference):
                try:
                    self._decode(inner)
                except _Unavailable:
                    if not objects.has_state_dict(value):
                        raise

    def _set_attributes(self, holder: Any, node: dict[str, Any], path: str) -> None:
        for name in node.get("deleted", ()):
            objects.delete_attribute(holder, name)
        for name, reference in node.get("attributes", {}).items():
            try:
                objects.set_attribute(holder, name, self._decode(reference))
            except _Unavailable as unavailable:
                if "state_dict" not in node:
                    self._stand_in(f"{path}.{name}", unavailable, _attribute_reader(holder, name))

    def _fill(self, holder: Any, references: list[Any], path: str) -> None:
        kind = OBJECT_ARRAY if kind_of(type(holder)) is ARRAY and holder.dtype.hasobject else kind_of(type(holder))
        assert isinstance(kind, Mutable)
        parts = []
        for index, reference in enumerate(references):
            try:
                parts.append(self._decode(reference))
            except _Unavailable as unavailable:
                read = _part_reader(holder, kind, index)
                if read() is _ABSENT:
                    self._lost.append(f"{path} (which holds {unavailable.what})")
                    return
                parts.append(read())
                self._stand_in(path, unavailable, read)
        kind.fill(holder, parts)

    def _stand_in(self, path: str, unavailable: _Unavailable, read: Callable[[], Any]) -> None:
        if not unavailable.harmless:
            self._stand_ins.append(_StandIn(f"{path} ({unavailable.what})", read(), read))

    def _decode(self, reference: Any) -> Any:
        if not isinstance(reference, list):
            return reference
        tag, first, *rest = reference
        if tag == OLD and first in self._old:
            return self._old[first]
        if tag == NEW:
            if isinstance(found := self._new[first], _Unavailable):
                raise _Unavailable(found.what)
            return found
        if tag == BYTES:
            return self._raw[first : first + rest[0]] if rest else bytes.fromhex(first)
        if tag == VALUE and isinstance(kind := kind_of(cls := self._class(first)), Value):
            return kind.make(cls, [self._decode(part) for part in rest])
        if tag == VIEW:
            offset, shape, strides, dtype = rest
            return np.ndarray(shape, dtype, self._decode(first).ravel("K").view(np.uint8), offset, strides)
        if tag == NAMED and first in _HARMLESS:
            return _HARMLESS[first]
        if tag == NAMED and is_users(first.partition(":")[0]) and (found := objects.find_loaded(first)):
            return found
        if tag == METHOD:
            method = getattr(self._decode(first), rest[0], None)
            if is_users(getattr(method, "__module__", "builtins")):
                return method
        raise _Unavailable(f"a {first}", rest[0]) if tag == UNSAVED else _Unavailable(_WHAT.get(tag, "an object"))


_WHAT = {NAMED: "a library's function or class", METHOD: "a library's method", OLD: "an object that a new env lacks"}


def _within(reference: Any) -> Iterator[Any]:
    """The references that tell whether one can be decoded. A set is not built, since its members may be empty yet."""
    if isinstance(reference, list) and reference[0] == VALUE:
        for part in reference[2:]:
            yield from _within(part)
    elif isinstance(reference, list) and reference[0] != BYTES:
        yield reference


def _attribute_reader(holder: Any, name: str) -> Callable[[], Any]:
    return lambda: objects.attributes_of(holder).get(name, _ABSENT)


def _part_reader(holder: Any, kind: Mutable, index: int) -> Callable[[], Any]:
    return lambda: next(iter(kind.parts(holder)[index:]), _ABSENT)
