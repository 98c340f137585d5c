"""The calls that callbacks have made on a run's envs. A checkpoint holds them all, since a rebuild makes them again."""

from itertools import takewhile
from typing import NamedTuple

import numpy as np

from trouper.arrays import State
from trouper.envs.calls import EnvCall

MOST_BYTES = 64 * 2**20


class Entry(NamedTuple):
    fragments: list[int]  # for each shard, the one that the call comes before
    callback: str
    call: EnvCall


class CallLog:
    """Its entries are in the order in which every shard gets them."""

    def __init__(self, state: State | None = None) -> None:
        self._entries: list[Entry] = []
        if state:
            arguments = np.split(np.array(state["arguments"]), np.cumsum(state["sizes"])[:-1])
            calls = map(EnvCall, state["methods"], arguments)
            self._entries = list(map(Entry, state["fragments"].tolist(), state["callbacks"], calls))
        self._bytes = sum(entry.call.arguments.nbytes for entry in self._entries)

    def add(self, entry: Entry, learned: list[int]) -> None:
        """`learned` counts each shard's fragments that will never be collected again."""
        self._entries.append(entry)
        self._bytes += entry.call.arguments.nbytes
        if self._bytes > MOST_BYTES:
            self._forget_the_oldest(learned)

    def due(self, shard: int, fragment: int) -> list[EnvCall]:
        recent = takewhile(lambda entry: entry.fragments[shard] >= fragment, reversed(self._entries))
        return [entry.call for entry in recent if entry.fragments[shard] == fragment][::-1]

    def made(self, shard: int, fragments: int) -> tuple[tuple[int, EnvCall], ...]:
        """Gives those that a shard has had once it has collected so many fragments."""
        return tuple((own.fragments[shard], own.call) for own in self._entries if own.fragments[shard] < fragments)

    def cancel(self, callback: str, learned: list[int]) -> None:
        """Drops the calls of a callback that no shard has had yet."""
        self._entries = [
            own for own in self._entries if own.callback != callback or np.less(own.fragments, learned).any()
        ]

    def state(self) -> State | None:
        if not self._entries:
            return None
        fragments, callbacks, calls = zip(*self._entries, strict=True)
        return {
            "fragments": np.array(fragments),
            "callbacks": list(callbacks),
            "methods": [call.method for call in calls],
            "arguments": np.concatenate([call.arguments for call in calls]),
            "sizes": np.array([len(call.arguments) for call in calls]),
        }

    def _forget_the_oldest(self, learned: list[int]) -> None:
        """It goes down to half of the limit, and keeps the last call that each method has had."""
        made = [entry for entry in self._entries if np.less(entry.fragments, learned).all()]
        last, forgotten = {entry.call.method: entry for entry in made}, set[int]()
        for entry in made:
            if self._bytes > MOST_BYTES // 2 and entry is not last[entry.call.method]:
                self._bytes -= entry.call.arguments.nbytes
                forgotten.add(id(entry))
        self._entries = [entry for entry in self._entries if id(entry) not in forgotten]
