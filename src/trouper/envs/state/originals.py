"""Taking objects back to what they held at their baseline, since a saved state says only how they differ from that."""

import json
from typing import Any

import numpy as np

from trouper.arrays import Array
from trouper.envs.state import objects
from trouper.envs.state.kinds import ARRAY, OBJECT_ARRAY, Mutable, kind_of
from trouper.envs.state.saving import Baseline, Walk


class Originals:
    """Make it before any of the baseline's objects has changed. It holds a copy of each array that could."""

    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline
        self._alive = {original.path: original.get() for original in baseline.originals.values()}
        self._attributes = {path: objects.attributes_of(value) for path, value in self._alive.items()}
        self._parts = {path: kind.parts(value) for path, value in self._alive.items() if (kind := _mutable(value))}

    def restore(self, saved: Array) -> None:
        """Undoes the changes that this saved state is silent on. Loading it then sets the rest."""
        mentioned = json.loads(saved.tobytes().partition(b"\n")[0])["old"]
        for path, value in Walk(self._baseline, {}).changed.items():
            node, before = mentioned.get(path, {}), self._attributes[path]
            for name in (before | objects.attributes_of(value)).keys() - node.get("attributes", {}).keys():
                if name in before:
                    objects.set_attribute(value, name, before[name])
                else:
                    objects.delete_attribute(value, name)
            if "parts" not in node and (kind := _mutable(value)):
                kind.fill(value, self._parts[path])


def _mutable(value: Any) -> Mutable | None:
    if isinstance(value, np.ndarray) and not value.flags.writeable:
        return None
    kind = OBJECT_ARRAY if kind_of(type(value)) is ARRAY and value.dtype.hasobject else kind_of(type(value))
    return kind if isinstance(kind, Mutable) else None
