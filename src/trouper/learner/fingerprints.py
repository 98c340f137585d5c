"""Digests of Python objects, which show whether one that a checkpoint can't rebuild has changed."""

import io
import pickle
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

import xxhash
from torch import Tensor

from trouper.arrays import on_host


def fingerprint(value: Any, path: str, paths: Mapping[int, str], *, with_numbers: bool) -> object:
    """Gives a digest of the value at `path`, or only its identity if it can't be pickled.

    Args:
        paths: By id, where each object that is saved anyway lies. One outside the value counts only by its path.
        with_numbers: Whether tensors count by their contents, or only by their shapes.
    """

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            if part is not value and not f"{paths.get(id(part), path)}.".startswith(f"{path}."):
                return paths[id(part)]
            if isinstance(part, Tensor):
                return on_host(part) if with_numbers else tuple(part.shape)
            if isinstance(part, FunctionType):
                return part.__qualname__, [cell.cell_contents for cell in part.__closure__ or ()]
            return part.__name__ if isinstance(part, type | ModuleType) else None

    try:
        Pickler(file := io.BytesIO()).dump(value)
    except Exception:
        return id(value)
    return xxhash.xxh3_64_intdigest(file.getvalue())
