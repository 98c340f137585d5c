"""Taking the tensors out of a function's arguments or results, and putting others in their places."""

from collections import OrderedDict
from collections.abc import Iterator
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from trouper.devices.recording import EagerOnly, Unread, Unrecordable
from trouper.settings import Section

Outline = tuple[Any, ...]
"""All of a nested value but its tensors' contents. It can be a dict's key."""

_CONSTANTS = (type(None), bool, int, float, str, range, np.generic, Enum, Section, Unread, nn.Module)


def outline_of(value: Any, tensors: list[Tensor], constants: list[Any]) -> Outline:
    """Appends the value's tensors to one list, and the other things at its leaves to the other."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return Tensor, value.shape, value.dtype
    if isinstance(value, tuple | list):
        return type(value), None, *[outline_of(inner, tensors, constants) for inner in value]
    if isinstance(value, _CONSTANTS):
        constants.append(value)
        return None, type(value), value
    if (
        type(value) in (dict, OrderedDict)
        or isinstance(value, SimpleNamespace)
        or hasattr(value, "__dataclass_fields__")
    ):
        items = value if isinstance(value, dict) else vars(value)
        return type(value), tuple(items), *[outline_of(inner, tensors, constants) for inner in items.values()]
    raise Unrecordable("" if isinstance(value, EagerOnly) else f"it takes or gives a {type(value).__name__}")


def filled(outline: Outline, tensors: Iterator[Tensor]) -> Any:
    """Undoes `outline_of`, with these tensors."""
    kind, names, *inner = outline
    if kind is Tensor:
        return next(tensors)
    if kind is None:
        return inner[0]
    values = [filled(each, tensors) for each in inner]
    if names is None:
        return kind._make(values) if hasattr(kind, "_make") else kind(values)
    made = kind.__new__(kind)
    (made if isinstance(made, dict) else vars(made)).update(zip(names, values, strict=True))
    return made
