"""Plain data as bytes, in the form in which an env's state is saved. No pickle is involved."""

import importlib
from types import SimpleNamespace
from typing import Any

from trouper.arrays import Array
from trouper.envs.state.kinds import builtins_digest
from trouper.envs.state.saver import StateSaver

PLAIN_DATA = "numbers, text, arrays, tensors, and lists, dicts and dataclasses of those"


class NotPlain(ValueError):
    """A value holds an object that can't be made again from bytes."""


def pack(value: Any) -> Array:
    """Raises `NotPlain` for what `unpack` could not make again."""
    holder, saver = _holder()
    holder.value, is_built_in = value, builtins_digest(value) is not None
    data = saver.save().data
    if not is_built_in:
        unpack(data)
    return data


def unpack(data: Array) -> Any:
    if b'"torch:Tensor"' in data.tobytes():  # An actor loads torch only when it must.
        importlib.import_module("torch")
    holder, saver = _holder()
    saver.load(data)
    if not hasattr(holder, "value"):
        what = "".join(f" {lost.removeprefix('env.value ')}" for lost in saver.lost()[:1])
        raise NotPlain(f"it holds something{what} other than {PLAIN_DATA}")
    return holder.value


def _holder() -> tuple[SimpleNamespace, StateSaver]:
    saver = StateSaver(holder := SimpleNamespace())
    saver.mark({})
    return holder, saver
