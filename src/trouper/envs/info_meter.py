"""Sums of the numbers that envs put in `info`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from trouper.arrays import Array
from trouper.experience import Totals

MOST_KEYS = 100


class InfoMeter:
    """Totals for `info/KEY`, over all steps, and `final_info/KEY`, over episodes' last steps.

    A nested key is written `outer.inner`. What isn't a finite number is passed over.
    """

    def __init__(self, keys: bool | tuple[str, ...]) -> None:
        self._keys = keys
        self._totals: Totals = {}

    def add(self, info: Mapping[str, Any], ended: bool, prefix: str = "") -> None:
        """One env's step."""
        for key, value in info.items():
            if isinstance(value, Mapping):
                self.add(value, ended, f"{prefix}{key}.")
            elif self._wants(name := f"{prefix}{key}") and _is_number(value):
                number = float(np.asarray(value).item())
                if math.isfinite(number):
                    self._count(f"info/{name}", number, 1)
                    self._count(f"final_info/{name}", number, ended)

    def add_batch(self, infos: Mapping[str, Any], rows: Array, ended: Array, prefix: str = "") -> None:
        """A vector env's step, for the envs in `rows`. Gymnasium's `_KEY` says which envs gave KEY."""
        for key, value in infos.items():
            if str(key).startswith("_") or key in ("final_obs", "final_info"):
                continue
            if isinstance(value, Mapping):
                self.add_batch(value, rows, ended, f"{prefix}{key}.")
            elif self._wants(name := f"{prefix}{key}") and _is_number(value, rows.size):
                numbers = np.asarray(value, np.float64).ravel()
                given = rows & infos.get(f"_{key}", True) & np.isfinite(numbers)
                for kind, where in (("info", given), ("final_info", given & ended)):
                    self._count(f"{kind}/{name}", sum(numbers[where].tolist()), int(where.sum()))

    def take(self) -> Totals:
        totals, self._totals = self._totals, {}
        return totals

    def _wants(self, name: str) -> bool:
        return self._keys if isinstance(self._keys, bool) else name in self._keys

    def _count(self, name: str, amount: float, count: int) -> None:
        if count and (name in self._totals or len(self._totals) < 2 * MOST_KEYS):
            total = self._totals.setdefault(name, [0.0, 0])
            total[0] += amount
            total[1] += count


def _is_number(value: Any, size: int = 1) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.size == size and value.dtype.kind in "biuf"
    return size == 1 and isinstance(value, int | float)
