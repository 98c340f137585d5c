"""Keeping a shard's snapshot outside its actor, by sending only what has changed with each fragment.

A snapshot's parts are never changed, so what two snapshots share holds the same values.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trouper.arrays import Array, State, is_tensor, mapped, on_host

_LEAST_BYTES = 4096  # A smaller array is quicker to send than to compare.


class _Unchanged:
    """An array, a list or a dict that is the very one before."""


@dataclass(frozen=True)
class _Slid:
    """An array that is the end of the one before, and then these rows."""

    rows: Array
    length: int


@dataclass(frozen=True)
class _Extended:
    """A list that is the one before, and then these items."""

    items: list[Any]


@dataclass(frozen=True)
class _Pieces:
    """An array that is the last `length` rows of these."""

    pieces: tuple[Array, ...]
    rows: int
    length: int


def changes(now: Any, before: Any) -> Any:
    """What `Journal.add` needs to get from one snapshot to the next. With None for `before`, that is all of it."""
    if now is before and isinstance(now, np.ndarray | list | dict):
        return _Unchanged()
    if isinstance(now, np.ndarray):
        return _slid(now, before) if now.nbytes >= _LEAST_BYTES and isinstance(before, np.ndarray) else now
    if isinstance(now, dict):
        return {key: changes(part, before.get(key) if isinstance(before, dict) else None) for key, part in now.items()}
    if not isinstance(now, list):
        return on_host(now)
    before = before if isinstance(before, list) else []
    if 0 < len(before) < len(now) and is_tensor(before[-1]) and before[-1] is now[len(before) - 1]:
        return _Extended(on_host(now[len(before) :]))
    if _is_text(now):
        return now
    return [changes(part, before[i] if i < len(before) else None) for i, part in enumerate(now)]


class Journal:
    def __init__(self, snapshot: State | None) -> None:
        self._kept = snapshot

    def add(self, changed: State) -> None:
        self._kept = _applied(changed, self._kept)

    def snapshot(self) -> State | None:
        return mapped(lambda x: np.concatenate(x.pieces)[-x.length :] if isinstance(x, _Pieces) else x, self._kept)


def _slid(now: Array, before: Array) -> Array | _Slid:
    alike = now.shape[1:] == before.shape[1:] and now.dtype == before.dtype
    if not (alike and now.flags.c_contiguous and before.flags.c_contiguous and now.ndim and before.ndim):
        return now
    dropped, misfit = divmod(now.ctypes.data - before.ctypes.data, now.nbytes // len(now))
    shared = len(before) - dropped
    return _Slid(now[shared:], len(now)) if not misfit and dropped >= 0 and 0 < shared <= len(now) else now


def _applied(change: Any, kept: Any) -> Any:
    if isinstance(change, _Unchanged):
        return kept
    if isinstance(change, np.ndarray):
        return change if change.flags.writeable else change.copy()  # A view would pin Ray's object store.
    if isinstance(change, dict):
        return {key: _applied(part, kept.get(key) if isinstance(kept, dict) else None) for key, part in change.items()}
    if isinstance(change, _Extended):
        return [*kept, *_applied(change.items, None)]
    if isinstance(change, _Slid):
        pieces, rows = (kept.pieces, kept.rows) if isinstance(kept, _Pieces) else ((kept,), len(kept))
        pieces, rows = (*pieces, change.rows.copy()) if len(change.rows) else pieces, rows + len(change.rows)
        while rows - len(pieces[0]) >= change.length:
            pieces, rows = pieces[1:], rows - len(pieces[0])
        return _Pieces(pieces, rows, change.length)
    if isinstance(change, list) and not _is_text(change):
        kept = kept if isinstance(kept, list) else []
        return [_applied(part, kept[i] if i < len(kept) else None) for i, part in enumerate(change)]
    return change


def _is_text(items: list[Any]) -> bool:
    """Such as a shard's boards, which are too many to visit one by one."""
    return set(map(type, items)) == {str}
