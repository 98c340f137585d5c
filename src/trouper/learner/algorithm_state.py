"""Saving and restoring all that an algorithm keeps besides the model, as data that a checkpoint can hold."""

import numbers
import random
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trouper.arrays import State, on_host
from trouper.devices.base import Device
from trouper.errors import JobError
from trouper.settings import Section
from trouper.user_code import is_users

_KEY = ("algorithm",)
_STATELESS = (Section, torch.device, torch.dtype, range)

Encoded = list[Any]
"""A value's kind, and its contents."""


class AlgorithmState:
    """It uses the algorithm's `state_dict` and `load_state_dict` if it defines them, and otherwise its attributes.

    Make it straight after the algorithm. A number that is still as it was then is not saved, so one that was copied
    from the config follows the config when a later run retunes that.
    """

    def __init__(self, algorithm: Any, model: nn.Module, device: Device) -> None:
        self._algorithm, self._model, self._device = algorithm, model, device
        saver = getattr(type(algorithm), "state_dict", None)
        if (saver is None) == hasattr(algorithm, "load_state_dict"):
            lacking = "state_dict" if saver is None else "load_state_dict"
            raise JobError(f"an algorithm needs both state_dict and load_state_dict, or neither; add {lacking}", _KEY)
        self._has_own = saver is not None
        # A module's inherited state_dict would leave out its optimisers.
        self._is_automatic = saver in (None, nn.Module.state_dict)
        self._initial = {
            name: self._encode(own, name, set()) for name, own in self._attributes().items() if _is_number(own)
        }

    def save(self) -> State:
        attributes = {name: self._encode(own, name, set()) for name, own in self._attributes().items()}
        unchanged = {name for name, first in self._initial.items() if _is_same_number(attributes.get(name), first)}
        state: State = {"attributes": {name: own for name, own in attributes.items() if name not in unchanged}}
        if self._has_own:
            state["own"] = self._encode(self._algorithm.state_dict(), "state_dict()", set())
        return state

    def load(self, state: State) -> None:
        for name, encoded in (self._initial | state["attributes"]).items():
            setattr(self._algorithm, name, self._decode(encoded, getattr(self._algorithm, name, None), name))
        if self._has_own:
            self._algorithm.load_state_dict(self._decode(state["own"], None, "state_dict()"))

    def load_networks(self, state: State) -> None:
        """Takes the networks and parameters of another run's algorithm that have the names of this one's."""
        for name, own in self._attributes().items():
            is_network = hasattr(own, "state_dict") and not hasattr(own, "step")
            is_learned = isinstance(own, nn.Parameter) and own.requires_grad
            if (is_network or is_learned) and name in state["attributes"]:
                self._decode(state["attributes"][name], own, name)

    def _attributes(self) -> dict[str, Any]:
        if not self._is_automatic:
            return {}
        inherited = vars(nn.Module()) if isinstance(self._algorithm, nn.Module) else {}
        found = vars(self._algorithm).items()
        return {name: own for name, own in found if name not in inherited and not self._is_left_out(own)}

    def _is_left_out(self, value: Any) -> bool:
        if value is self._model or value is self._algorithm or isinstance(value, (type, *_STATELESS)):
            return True
        return callable(value) and not hasattr(value, "state_dict") and not is_users(type(value).__module__)

    def _encode(self, value: Any, name: str, within: set[int]) -> Encoded:
        """`within` are the objects that hold this one. A reference back to one of those is left as it is."""
        if id(value) in within or self._is_left_out(value):
            return ["kept", None]
        within = within | {id(value)}
        if isinstance(value, Tensor):
            return ["tensor" if value.is_cpu else "device tensor", on_host(value)]
        if isinstance(value, np.ndarray):
            return ["value", value.copy()]
        if value is None or isinstance(value, str | numbers.Real | np.bool_):
            return ["value", value.item() if isinstance(value, np.generic) else value]
        if isinstance(value, Mapping):
            return ["dict", [[self._encode(part, name, within) for part in item] for item in value.items()]]
        if isinstance(value, list | tuple | deque | set):
            return ["tuple" if isinstance(value, tuple) else "list", [self._encode(own, name, within) for own in value]]
        return ["object", self._encode(_state_of(value, name), name, within)]

    def _decode(self, encoded: Encoded, present: Any, name: str) -> Any:
        """Restores a value. It reuses the `present` one where it can, since an optimiser may refer to it."""
        kind, contents = encoded
        if kind == "kept":
            return present
        if kind == "value":
            return np.array(contents) if isinstance(contents, np.ndarray) else contents
        if kind == "object":
            is_plain = is_users(type(present).__module__) and not hasattr(present, "state_dict")
            _set_state(present, self._decode(contents, vars(present) if is_plain else None, name), name)
            return present
        if kind == "dict":
            given = present if isinstance(present, dict) else {}
            keys = [self._decode(key, None, name) for key, _ in contents]
            items = {key: self._decode(own, given.get(key), name) for key, (_, own) in zip(keys, contents, strict=True)}
            given.clear()
            given.update(items)
            return given
        if kind in ("list", "tuple"):
            return self._decode_sequence(kind, contents, present, name)
        tensor = self._device.restore(contents) if kind == "device tensor" else torch.tensor(contents)
        if isinstance(present, Tensor) and (present.shape, present.dtype) == (tensor.shape, tensor.dtype):
            present.detach().copy_(tensor)
            return present
        return tensor

    def _decode_sequence(self, kind: str, contents: list[Encoded], present: Any, name: str) -> Any:
        given = list(present) if isinstance(present, list | tuple | deque) else []
        given += [None] * (len(contents) - len(given))
        values = [self._decode(own, old, name) for own, old in zip(contents, given, strict=False)]
        if kind == "tuple":
            return getattr(present, "_make", tuple)(values)
        if not isinstance(present, list | deque | set):
            return values
        present.clear()
        (present.update if isinstance(present, set) else present.extend)(values)
        return present


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (isinstance(value, Tensor) and not value.dim())


def _is_same_number(encoded: Encoded | None, first: Encoded) -> bool:
    return encoded is not None and encoded[0] == first[0] and np.array_equal(encoded[1], first[1])


def _state_of(value: Any, name: str) -> Any:
    if hasattr(value, "state_dict"):
        return value.state_dict()
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, random.Random):
        return value.getstate()
    if is_users(type(value).__module__) and hasattr(value, "__dict__"):
        return vars(value)
    raise JobError(
        f"the algorithm's {name} holds a {type(value).__name__}, which a checkpoint can't. Keep tensors, arrays, "
        "numbers, text, lists, dicts and objects with a state_dict, or choose what to save in a state_dict of its own",
        _KEY,
    )


def _set_state(value: Any, state: Any, name: str) -> None:
    """A plain object of the user's has been restored already, through its `vars`."""
    if hasattr(value, "load_state_dict"):
        value.load_state_dict(state)
    elif isinstance(value, torch.Generator):
        value.set_state(state)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    elif isinstance(value, random.Random):
        value.setstate(state)
    elif not is_users(type(value).__module__):
        raise JobError(f"the algorithm's {name} held an object that it now lacks; make it in __init__", _KEY)
