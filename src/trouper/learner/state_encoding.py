"""Turning an algorithm's values into data that a checkpoint can hold, and back.

A value is saved as a list of its kind and its contents. Restoring reuses the objects that the algorithm's constructor
has made, since its optimisers refer to them, and never imports anything.
"""

import numbers
import random
from collections import deque
from collections.abc import Mapping
from enum import Enum
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trouper.accel.compiling import Compiled
from trouper.arrays import State, on_host
from trouper.devices.base import Device
from trouper.learner.fingerprints import fingerprint
from trouper.networks.model_config import ModelConfig
from trouper.settings import Section
from trouper.spaces import Spaces
from trouper.user_code import is_third_party

_OF_EVERY_MODULE = set(vars(nn.Module())) - {"training"}
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_CONSTANT = (Section, ModelConfig, Spaces)  # whose cached properties would look like changes

Encoded = list[Any]


def attributes_of(value: Any) -> dict[str, Any]:
    """Of a module, it leaves out what `state_dict` covers."""
    left_out = _OF_EVERY_MODULE if isinstance(value, nn.Module) else ()
    return {name: own for name, own in vars(value).items() if name not in left_out and not isinstance(own, Compiled)}


def only_values(encoded: Encoded) -> Encoded:
    """Leaves out of a module or a parameter all but its tensors' values."""
    kind, contents = encoded
    return ["object", contents[0]] if kind == "module" else contents[0] if kind == "parameter" else encoded


def _settings_of(layer: nn.Module) -> dict[str, Any]:
    """Gives the attributes that an algorithm might change, such as `training` or a dropout's `p`."""
    attributes = attributes_of(layer)
    if is_third_party(type(layer).__module__):
        return attributes
    return {name: own for name, own in attributes.items() if isinstance(own, int | float) and name[0] != "_"}


class StateEncoder:
    """A value's `path` says where it is among the algorithm's attributes, as in `optimizers['all']`."""

    def __init__(self, fixed: list[Any], first: "StateEncoder | None" = None) -> None:
        """The `fixed` objects are saved elsewhere. `first` has encoded the algorithm as its constructor left it."""
        self._fixed, self._first = fixed, first
        self._paths: dict[int, tuple[str, Any]] = {}  # of the mutable values so far, which it keeps alive
        self._parts: dict[int, str] = {}  # the paths of modules' layers and tensors
        self.numbers: dict[str, Encoded] = {}  # by path, like the next four
        self.objects: dict[str, Any] = {}  # that only the constructor can make
        self.unsaveable: dict[str, Any] = {}
        self._layouts: dict[str, object] = {}
        self._digests: dict[str, object] = {}

    def finish(self) -> list[str]:
        """Call it after the last value. It gives the reasons why a new algorithm could not be made into this one."""
        paths = {id(own): f"fixed {index}" for index, own in enumerate(self._fixed)}
        paths = {key: path for key, (path, _) in self._paths.items()} | self._parts | paths
        first = self._first or self
        self._digests = {at: fingerprint(own, at, paths, with_numbers=True) for at, own in self.unsaveable.items()}
        # A network may be reset by making another like it, as long as whatever referred to the old one follows.
        if first is self or any(own is not first.objects.get(path) for path, own in self.objects.items()):
            self._layouts = {path: _layout(own, path, paths) for path, own in self.objects.items()}
        return [
            *(
                f"the algorithm's {path} holds a {type(self.unsaveable[path]).__name__} that has changed"
                for path, digest in self._digests.items()
                if digest != first._digests.get(path)
            ),
            *(
                f"the algorithm's {path} is no longer built as in its constructor"
                for path, layout in self._layouts.items()
                if layout != first._layouts.get(path)
            ),
        ]

    def layers(self, module: nn.Module, path: str) -> State:
        """Gives what a module's `state_dict` leaves out: its layers' attributes, and which parameters are frozen."""
        for name, part in (*module.named_modules(), *module.named_parameters(), *module.named_buffers()):
            self._parts.setdefault(id(part), f"{path}.{name}" if name else path)
        return {
            "layers": {name: self.each(_settings_of(own), _start(path, name)) for name, own in module.named_modules()},
            "learning": self.each({name: own.requires_grad for name, own in module.named_parameters()}, f"{path}."),
        }

    def each(self, values: Mapping[str, Any], start: str) -> dict[str, Encoded]:
        return {name: self.encode(value, start + name) for name, value in values.items()}

    def encode(self, value: Any, path: str) -> Encoded:
        if any(value is own for own in self._fixed) or (self._fixed and isinstance(value, _CONSTANT)):
            return ["kept", None]
        if isinstance(value, Enum):
            return ["enum", value.name]
        if value is None or isinstance(value, str | numbers.Real | np.generic):
            return self._number(
                ["scalar", np.array(value)] if _is_numpy_number(value) else ["value", _plain(value)], path
            )
        if isinstance(value, tuple):
            return ["tuple", self._items(value, path)]
        if isinstance(value, MethodType) and any(value.__self__ is own for own in self._fixed[:1]):
            return ["method", value.__name__]
        if id(value) in self._paths:
            return ["same", self._paths[id(value)][0]]
        self._paths[id(value)] = path, value
        return self._mutable(value, path)

    def _mutable(self, value: Any, path: str) -> Encoded:
        if isinstance(value, nn.Parameter):
            return [
                "parameter",
                [self._mutable(value.data, path), self.encode(value.requires_grad, f"{path}.learning")],
            ]
        if isinstance(value, Tensor):
            encoded = ["tensor" if value.is_cpu else "device tensor", on_host(value)]
            return encoded if value.dim() else self._number(encoded, path)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return ["value", value.copy()]
        if isinstance(value, Mapping):
            keys = StateEncoder([])
            pairs = [[keys.encode(key, path), self.encode(own, f"{path}[{key!r}]")] for key, own in value.items()]
            return self._opaque(value, path) if keys.unsaveable else ["dict", pairs]
        if isinstance(value, deque):
            return ["deque", [value.maxlen, self._items(value, path)]]
        if isinstance(value, list | set):
            return ["list" if isinstance(value, list) else "set", self._items(value, path)]
        state = state_of(value)
        is_plain = is_third_party(type(value).__module__) or isinstance(value, SimpleNamespace)
        if state is None and (not is_plain or not hasattr(value, "__dict__") or isinstance(value, type | Section)):
            return self._opaque(value, path)
        self.objects[path] = value
        if state is None:
            return ["instance", [type(value).__qualname__, self.each(attributes_of(value), f"{path}.")]]
        if isinstance(value, nn.Module):
            return ["module", [self.encode(state, path + "()"), self.layers(value, path)]]
        return ["object", self.encode(state, path + "()")]

    def _items(self, values: Any, path: str) -> list[Encoded]:
        return [self.encode(value, f"{path}[{index}]") for index, value in enumerate(values)]

    def _number(self, encoded: Encoded, path: str) -> Encoded:
        self.numbers[path] = encoded
        first = self._first.numbers.get(path) if self._first else None
        is_same = first and first[0] == encoded[0] and repr(first[1]) == repr(encoded[1])
        return ["initial", None] if first and is_same and np.array_equal(first[1], encoded[1]) else encoded

    def _opaque(self, value: Any, path: str) -> Encoded:
        """A value that can't be saved does no harm while it stays as the constructor made it."""
        self.unsaveable[path] = value
        del self._paths[id(value)]
        return ["kept", None]


class StateDecoder:
    def __init__(self, algorithm: Any, initial: dict[str, Encoded], device: Device) -> None:
        self._algorithm, self._initial, self._device = algorithm, initial, device
        self._restored: dict[str, Any] = {}  # by path
        self._reused: dict[int, Any] = {}
        self.lost: list[str] = []

    def each(self, attributes: Mapping[str, Encoded], owner: Any, start: str) -> None:
        for name, encoded in attributes.items():
            present = getattr(owner, name, None)
            if (value := self.decode(encoded, present, start + name)) is not present or not hasattr(owner, name):
                setattr(owner, name, value)

    def layers(self, saved: State, module: nn.Module, path: str) -> None:
        layers, parameters = dict(module.named_modules()), dict(module.named_parameters())
        for name in filter(layers.__contains__, saved["layers"]):
            self.each(saved["layers"][name], layers[name], _start(path, name))
        for name in saved["learning"].keys() & parameters.keys():
            own = parameters[name]
            own.requires_grad_(self.decode(saved["learning"][name], own.requires_grad, f"{path}.{name}"))

    def decode(self, encoded: Encoded, present: Any, path: str) -> Any:
        kind, contents = encoded
        if kind == "initial":
            first = self._initial.get(path)
            return self.decode(first, present, path) if first else present
        if kind == "same":
            return self._restored.get(contents, present)
        if kind == "method":
            return getattr(self._algorithm, contents)
        if kind == "kept":
            return present
        if kind == "parameter":
            parameter = self.decode(contents[0], present, path)
            parameter = parameter if isinstance(parameter, nn.Parameter) else nn.Parameter(parameter, False)
            self._restored[path] = parameter
            return parameter.requires_grad_(self.decode(contents[1], parameter.requires_grad, f"{path}.learning"))
        if kind == "scalar":
            return np.array(contents)[()]
        if kind == "enum":
            return type(present)[contents] if isinstance(present, Enum) else self._lose(present, path)
        if kind == "tuple":
            return getattr(present, "_make", tuple)(self._items(contents, present, path))
        # Two paths that led to one object at first may have parted since.
        present = None if id(present) in self._reused else self._reused.setdefault(id(present), present)
        self._restored[path] = present  # for a reference back to it from inside
        self._restored[path] = self._mutable(kind, contents, present, path)
        return self._restored[path]

    def _mutable(self, kind: str, contents: Any, present: Any, path: str) -> Any:
        if kind == "value":
            return np.array(contents) if isinstance(contents, np.ndarray) else contents
        if kind in ("tensor", "device tensor"):
            tensor = self._device.restore(contents) if kind == "device tensor" else torch.tensor(contents)
            if not (isinstance(present, Tensor) and (present.shape, present.dtype) == (tensor.shape, tensor.dtype)):
                return tensor
            present.detach().copy_(tensor)
        elif kind == "dict":
            present = present if isinstance(present, dict) else {}
            keys = [StateDecoder(None, {}, self._device).decode(key, None, path) for key, _ in contents]
            items = [
                self.decode(own, present.get(key), f"{path}[{key!r}]")
                for key, (_, own) in zip(keys, contents, strict=True)
            ]
            present.clear()
            present.update(dict(zip(keys, items, strict=True)))
        elif kind in ("list", "set", "deque"):
            blank: Any = deque(maxlen=contents[0]) if kind == "deque" else set() if kind == "set" else []
            items = self._items(contents[1] if kind == "deque" else contents, present, path)
            present = present if isinstance(present, type(blank)) else blank
            present.clear()
            (present.update if kind == "set" else present.extend)(items)
        elif kind == "module" and isinstance(present, nn.Module):
            present.load_state_dict(self.decode(contents[0], None, path + "()"))
            self.layers(contents[1], present, path)
        elif kind == "object" and state_of(present) is not None:
            _set_state(present, self.decode(contents, None, path + "()"))
        elif kind == "instance" and type(present).__qualname__ == contents[0]:
            self.each(contents[1], present, f"{path}.")
        else:
            self._lose(present, path)
        return present

    def _items(self, contents: list[Encoded], present: Any, path: str) -> list[Any]:
        given = dict(enumerate(present)) if isinstance(present, list | tuple | deque) else {}
        return [self.decode(own, given.get(index), f"{path}[{index}]") for index, own in enumerate(contents)]

    def _lose(self, present: Any, path: str) -> Any:
        self.lost.append(f"the algorithm's {path} held an object that its constructor doesn't make")
        return present


def _start(path: str, layer: str) -> str:
    return f"{path}.{layer}." if layer else f"{path}."


def _layout(value: Any, path: str, paths: dict[int, str]) -> object:
    """Gives what restoring an object's saved state would not set."""
    if isinstance(value, GENERATORS) or not hasattr(value, "state_dict"):
        return type(value).__qualname__
    if isinstance(value, torch.optim.Optimizer):
        value = type(value), [group["params"] for group in value.param_groups]
    return fingerprint(value, path, paths, with_numbers=False)


def _is_numpy_number(value: Any) -> bool:
    return isinstance(value, np.number | np.bool_)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def state_of(value: Any) -> Any:
    """Gives None for a value that has no method for that."""
    if hasattr(value, "state_dict") and not isinstance(value, type):
        return value.state_dict()
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state()
    return value.getstate() if isinstance(value, random.Random) else None


def _set_state(value: Any, state: Any) -> None:
    if hasattr(value, "load_state_dict"):
        value.load_state_dict(state)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    else:
        (value.setstate if isinstance(value, random.Random) else value.set_state)(state)
