"""Sums of the numbers that envs put in `info`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from trouper.arrays import Array, as_array, is_tensor
from trouper.experience import ENDINGS, SUCCESSES, Totals

MOST_KEYS = 100
SUCCESS_KEY = "is_success"


class InfoMeter:
    """Totals for `info/KEY`, over all steps, and `final_info/KEY`, over episodes' last steps. It counts successes too.

    A nested key is written `outer.inner`. What isn't a finite number is passed over.
    """

    def __init__(self, keys: bool | tuple[str, ...]) -> None:
        self._keys, self.reads_every_step = keys, bool(keys)
        self._totals: Totals = {}
        self._endings, self._successes = 0, list[float]()

    def add(self, info: Mapping[str, Any], ended: bool) -> None:
        """One env's step."""
        if ended:
            self._endings += 1
            if SUCCESS_KEY in info and (success := _numbers(info[SUCCESS_KEY], 1)) is not None:
                self._successes.append(float(success[0] > 0))
        if self._keys:
            self._add(info, ended, "")

    def add_batch(self, infos: Mapping[str, Any], rows: Array, ended: Array) -> None:
        """A vector env's step, for the envs in `rows`. Gymnasium's `_KEY` says which envs gave KEY."""
        self._endings += int(np.count_nonzero(ended & rows))
        if SUCCESS_KEY in infos and (successes := _numbers(infos[SUCCESS_KEY], rows.size)) is not None:
            given = rows & ended & infos.get(f"_{SUCCESS_KEY}", True)
            self._successes += (successes[given] > 0).astype(float).tolist()
        if self._keys:
            self._add_batch(infos, rows, ended, "")

    def take(self) -> Totals:
        totals, self._totals = self._totals, {}
        if self._endings:
            totals[ENDINGS] = [self._endings, 1]
        if self._successes:
            totals[SUCCESSES] = [sum(self._successes), len(self._successes)]
        self._endings, self._successes = 0, []
        return totals

    def _add(self, info: Mapping[str, Any], ended: bool, prefix: str) -> None:
        for key, value in info.items():
            if isinstance(value, Mapping):
                self._add(value, ended, f"{prefix}{key}.")
            elif self._wants(name := f"{prefix}{key}") and (numbers := _numbers(value, 1)) is not None:
                is_finite = math.isfinite(number := float(numbers[0]))
                self._count(f"info/{name}", number, int(is_finite))
                self._count(f"final_info/{name}", number, int(is_finite and ended))

    def _add_batch(self, infos: Mapping[str, Any], rows: Array, ended: Array, prefix: str) -> None:
        for key, value in infos.items():
            if str(key).startswith("_") or key in ("final_obs", "final_info"):
                continue
            if isinstance(value, Mapping):
                self._add_batch(value, rows, ended, f"{prefix}{key}.")
            elif self._wants(name := f"{prefix}{key}") and (numbers := _numbers(value, rows.size)) is not None:
                given = rows & infos.get(f"_{key}", True) & np.isfinite(numbers)
                for kind, where in (("info", given), ("final_info", given & ended)):
                    self._count(f"{kind}/{name}", sum(numbers[where].tolist()), int(where.sum()))

    def _wants(self, name: str) -> bool:
        return self._keys if isinstance(self._keys, bool) else name in self._keys

    def _count(self, name: str, amount: float, count: int) -> None:
        if count and (name in self._totals or len(self._totals) < 2 * MOST_KEYS):
            total = self._totals.setdefault(name, [0.0, 0])
            total[0] += amount
            total[1] += count


def _numbers(value: Any, size: int) -> Array | None:
    """The value as a flat array of this size, or None if it is anything else."""
    if isinstance(value, np.ndarray) and value.dtype == object and value.shape == (size,):
        # This is how Gymnasium batches tensors. An env that gave nothing has None.
        each = [_numbers(np.nan if own is None else own, 1) for own in value]
        return np.concatenate(each) if all(own is not None for own in each) else None  # type: ignore[arg-type]
    if not (isinstance(value, int | float | np.ndarray | np.generic) or is_tensor(value)):
        return None
    array = np.array(float(value)) if isinstance(value, int | float) else as_array(value)
    return array.astype(np.float64).ravel() if array.size == size and array.dtype.kind in "biuf" else None
