"""Nested state as JSON and a flat set of arrays, so that a checkpoint needs no pickle."""

from typing import Any

import numpy as np

from trouper.arrays import Tree

_ARRAY = "$array"


def split(state: Any, arrays: Tree) -> Any:
    """Moves the arrays of `state` into `arrays`, and gives the rest with their names in their places."""
    if isinstance(state, np.ndarray):
        name = str(len(arrays))
        arrays[name] = np.asarray(state, order="C")
        return {_ARRAY: name}
    if isinstance(state, dict):
        return {key: split(value, arrays) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return [split(value, arrays) for value in state]
    return state


def merge(outline: Any, arrays: Tree) -> Any:
    """Undoes `split`. Tuples come back as lists."""
    if isinstance(outline, dict):
        if _ARRAY in outline:
            return arrays[outline[_ARRAY]]
        return {key: merge(value, arrays) for key, value in outline.items()}
    if isinstance(outline, list):
        return [merge(value, arrays) for value in outline]
    return outline
