"""Sharing a program's instructions between two threads.

Any order that respects their dependencies gives the same bits, unlike the threads of BLAS. So this may follow the
machine, whereas `resources.threads` must be fixed by the job.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from trouper.devices.recording import Instruction

_LONG_SECONDS = 5e-6  # Shorter instructions go with the long ones that they follow or serve.
_WAKING_SECONDS = 2e-6  # for a signal, and the data behind it, to reach the other CPU
LEAST_GAIN = 0.15  # of the time on one thread


@dataclass
class Thread:
    """One thread's instructions. Each wait is for the other thread's next signal."""

    order: list[int] = field(default_factory=list)  # indices of instructions, like the next two
    waits_before: set[int] = field(default_factory=set)
    signals_after: set[int] = field(default_factory=set)
    seen: int = -1  # the last position in the other's order that it has waited for
    clock: float = 0.0


def two_threads(instructions: Sequence[Instruction]) -> tuple[Thread, Thread] | None:
    """Gives each long instruction to the thread that can finish it first, starting with the longest chains.

    It gives None if one thread would be about as quick.
    """
    long = [index for index, own in enumerate(instructions) if own.seconds >= _LONG_SECONDS]
    if len(long) < 2:
        return None
    plan = _Plan(instructions)
    chains = [own.seconds for own in instructions]
    for index in reversed(range(len(instructions))):
        for earlier in plan.needs[index]:
            chains[earlier] = max(chains[earlier], instructions[earlier].seconds + chains[index])
    plan.place_short_ones(0)
    for index in sorted(long, key=lambda index: -chains[index]):
        pending = plan.pending(index)
        side = min((0, 1), key=lambda side: plan.start_of(pending, side))
        for each in pending[:-1]:
            plan.place(each, side)
        plan.place_short_ones(side)  # which the other thread would otherwise wait for until this one is done
        plan.place(index, side)
        plan.place_short_ones(side)
    for index in range(len(instructions)):
        if index not in plan.places:
            plan.place(index, 0)
    alone, together = sum(own.seconds for own in instructions), max(thread.clock for thread in plan.threads)
    return plan.threads if together + _WAKING_SECONDS < (1 - LEAST_GAIN) * alone else None


class _Plan:
    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self._instructions, self.needs = instructions, _dependencies(instructions)
        self.threads = Thread(), Thread()
        self.places: dict[int, tuple[int, int]] = {}  # the thread, and the position in its order
        self._ends: dict[int, float] = {}

    def pending(self, index: int) -> list[int]:
        """Gives an instruction, after all that it needs and that have no place yet."""
        found, unvisited = {index}, [index]
        while unvisited:
            new = self.needs[unvisited.pop()] - found - self.places.keys()
            found |= new
            unvisited += new
        return sorted(found)

    def start_of(self, indices: list[int], side: int) -> float:
        awaited = (earlier for index in indices for earlier in self._unseen(index, side))
        return max([self.threads[side].clock, *(self._ends[earlier] + _WAKING_SECONDS for earlier in awaited)])

    def place(self, index: int, side: int) -> None:
        thread, other = self.threads[side], self.threads[1 - side]
        thread.clock = self._ends[index] = self.start_of([index], side) + self._instructions[index].seconds
        if unseen := self._unseen(index, side):
            thread.seen = max(self.places[earlier][1] for earlier in unseen)
            # Waiting for the short ones that follow too costs little, and saves further waits.
            for following in other.order[thread.seen + 1 :]:
                if self._instructions[following].seconds >= _LONG_SECONDS or following in other.waits_before:
                    break
                thread.seen += 1
            thread.waits_before.add(index)
            other.signals_after.add(other.order[thread.seen])
        self.places[index] = side, len(thread.order)
        thread.order.append(index)

    def place_short_ones(self, side: int) -> None:
        """Places those that this thread can run now without waiting."""
        for index, own in enumerate(self._instructions):
            is_ready = index not in self.places and self.needs[index] <= self.places.keys()
            if is_ready and own.seconds < _LONG_SECONDS and not self._unseen(index, side):
                self.place(index, side)

    def _unseen(self, index: int, side: int) -> list[int]:
        """Gives what an instruction needs from the other thread, and this one has not waited for yet."""
        placed = ((earlier, *self.places[earlier]) for earlier in self.needs[index] if earlier in self.places)
        return [earlier for earlier, own, position in placed if own != side and position > self.threads[side].seen]


def _dependencies(instructions: Sequence[Instruction]) -> list[set[int]]:
    """Gives, for each instruction, the earlier ones that write what it touches or read what it writes."""
    accesses: dict[int, list[tuple[int, range, bool]]] = defaultdict(list)  # by storage
    needs, last_in_order = list[set[int]](), list[int]()
    for index, instruction in enumerate(instructions):
        needs.append(set(last_in_order if instruction.in_order else ()))
        if instruction.in_order:
            last_in_order = [index]
        for tensors, writes in ((instruction.reads, False), (instruction.writes, True)):
            for tensor in filter(Tensor.numel, tensors):
                span, earlier = _span(tensor), accesses[tensor.untyped_storage().data_ptr()]
                for other, other_span, other_writes in earlier:
                    overlaps = span.start < other_span.stop and other_span.start < span.stop
                    if overlaps and (writes or other_writes) and other != index:
                        needs[index].add(other)
                earlier.append((index, span, writes))
    return needs


def _span(tensor: Tensor) -> range:
    """Gives the addresses from a tensor's first byte to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())
