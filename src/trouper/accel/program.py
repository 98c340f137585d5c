"""Replaying a recording on the memory that it used, which is a CPU's counterpart of a CUDA graph."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trouper.accel.lowering import lower
from trouper.accel.scheduling import Thread, two_threads
from trouper.accel.threads import Signals, Step, joined, run_on_two
from trouper.devices.recording import Instruction, Operation

_STARTING_SECONDS = 60e-6  # for a second thread that has been asleep
_FILLERS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("randn", "randn_like"), Tensor.normal_),
    **dict.fromkeys(("rand", "rand_like"), Tensor.uniform_),
}


class Draw(NamedTuple):
    """Random numbers that depend on nothing in the program, so they can be drawn before it runs."""

    fill: Callable[[Tensor], Tensor]
    tensor: Tensor


class Program:
    """A recorded function from tensors to tensors, with its steps for one thread and perhaps for two."""

    def __init__(
        self, steps: Sequence[Operation | Instruction], inputs: list[Tensor], outputs: list[Tensor], threads: int
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        # The generator's order must be kept, so either all of the numbers are drawn ahead or none.
        random = [step for step in steps if isinstance(step, Operation) and step.is_random]
        self.draws_ahead = all(map(_can_be_drawn_ahead, random))
        self.draws = [Draw(_FILLERS[step.name], step.results[0]) for step in random if self.draws_ahead]
        skipped = set(map(id, random if self.draws_ahead else ()))
        lowered = (lower(step) if isinstance(step, Operation) else [step] for step in steps if id(step) not in skipped)
        instructions = [each for several in lowered for each in several]
        written = {_storage(tensor): tensor.untyped_storage().nbytes() for own in instructions for tensor in own.writes}
        self.bytes, self.seconds = sum(written.values()), sum(own.seconds for own in instructions)
        self.checks = [own.check for own in instructions if own.check]
        self.signals, self.alone = Signals(), joined(own.run for own in instructions)
        plan = two_threads(instructions) if threads > 1 else None
        self.shared = _shared_steps(plan, instructions, self.signals) if plan else (self.alone, [])
        self.saved_seconds = self.seconds - max(thread.clock for thread in plan) if plan else 0.0

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        if inputs:
            torch._foreach_copy_(self.inputs, inputs)
        for fill, tensor in self.draws:
            fill(tensor)
        if is_worth_sharing([self]):
            run_on_two(*self.shared, [self.signals])
        else:
            for step in self.alone:
                step()
        for check in self.checks:
            check()
        return [output.clone() for output in self.outputs]


def is_worth_sharing(programs: Sequence[Program]) -> bool:
    return sum(program.saved_seconds for program in programs) > _STARTING_SECONDS


def _can_be_drawn_ahead(operation: Operation) -> bool:
    is_global = operation.kwargs.get("generator") is None
    return operation.name in _FILLERS and is_global and not operation.written and operation.results[0].is_contiguous()


def _shared_steps(
    plan: Sequence[Thread], instructions: Sequence[Instruction], signals: Signals
) -> tuple[list[Step], list[Step]]:
    """The second thread starts when the first does, and the first ends after the second."""
    (start, await_start), (end, await_end) = signals.new(), signals.new()
    pairs = [[signals.new() for _ in thread.signals_after] for thread in plan]
    found: list[list[Step]] = [[start], [await_start]]
    for side, thread in enumerate(plan):
        given, awaited = deque(pairs[side]), deque(pairs[1 - side])
        for index in thread.order:
            if index in thread.waits_before:
                found[side].append(awaited.popleft()[1])
            found[side].append(instructions[index].run)
            if index in thread.signals_after:
                found[side].append(given.popleft()[0])
    return joined([*found[0], await_end]), joined([*found[1], end])


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
