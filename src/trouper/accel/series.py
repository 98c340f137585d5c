"""Replaying programs one after another, each on its own slice of the same inputs, with no Python between them."""

import ctypes
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from trouper.accel.program import Program, is_worth_sharing
from trouper.accel.threads import Step, address_of, joined, run_on_two
from trouper.arrays import Array


def replay_series(
    programs: Sequence[Program], inputs: Sequence[Tensor], wanted: Mapping[Program, Mapping[str, Tensor]]
) -> dict[str, Tensor]:
    """Gives the same bits as calling each program in turn would, if they agree about `Program.draws_ahead`.

    Args:
        inputs: For each of a program's inputs, a contiguous tensor that holds those of all the calls end to end.
        wanted: Each program's contiguous outputs, by name.

    Returns:
        By name, the outputs of the calls that have one, stacked in order.
    """
    turns = {program: [turn for turn, own in enumerate(programs) if own is program] for program in wanted}
    sizes = Counter(name for program in programs for name in wanted[program])
    samples = {name: output for own in wanted.values() for name, output in own.items()}
    stacks = {name: samples[name].new_empty(size, *samples[name].shape) for name, size in sizes.items()}
    ranks = {name: np.cumsum([name in wanted[program] for program in programs]) - 1 for name in stacks}
    draws = _drawn_ahead(programs, turns)

    before, after = dict[int, Array](), dict[int, Array]()
    for program, own in turns.items():
        sources = [(whole, np.array(own)) for whole in inputs] + [(x, np.arange(len(own))) for x in draws[program]]
        targets = [*program.inputs, *(draw.tensor for draw in program.draws)]
        copies = [(x.data_ptr(), _slices(*source, x), x.nbytes) for x, source in zip(targets, sources, strict=True)]
        before |= zip(own, _copying(copies, len(own)), strict=True)
        outputs = wanted[program].items()
        results = [(_slices(stacks[name], ranks[name][own], x), x.data_ptr(), x.nbytes) for name, x in outputs]
        after |= zip(own, _copying(results, len(own)), strict=True)

    is_shared = is_worth_sharing(programs)
    steps: list[Step | Array] = []
    for turn, program in enumerate(programs):
        steps += [before[turn], *(program.shared[0] if is_shared else program.alone), after[turn]]
    first = joined(steps)
    if is_shared:
        second = joined(step for program in programs for step in program.shared[1])
        run_on_two(first, second, [program.signals for program in turns])
    else:
        for step in first:
            step()
    for check in (check for program in turns for check in program.checks):
        check()
    return stacks


def _drawn_ahead(programs: Sequence[Program], turns: Mapping[Program, list[int]]) -> dict[Program, list[Tensor]]:
    """Gives, for each of a program's draws, the numbers of all its calls. They are drawn in the order of the calls."""
    stacks = {own: [draw.tensor.new_empty(len(turns[own]), *draw.tensor.shape) for draw in own.draws] for own in turns}
    parts = {program: [iter(stack.unbind()) for stack in own] for program, own in stacks.items()}
    for program in programs:
        for draw, own in zip(program.draws, parts[program], strict=True):
            draw.fill(next(own))
    return stacks


def _slices(whole: Tensor, places: Array, like: Tensor) -> Array:
    """Gives the addresses of some slices of a tensor, each with the size of `like`."""
    assert (whole.is_contiguous(), whole.dtype) == (True, like.dtype)
    assert (places[-1] + 1) * like.numel() <= whole.numel()
    return np.asarray(whole.data_ptr() + places * like.nbytes)


def _copying(copies: Sequence[tuple[Array | int, Array | int, int]], count: int) -> Array:
    """Gives a table of copies for each of `count` turns. A copy is a target, a source and a number of bytes."""
    table = np.full((count, len(copies), 4), address_of(ctypes.memmove), np.int64)
    for place, copy in enumerate(copies):
        table[:, place, 1], table[:, place, 2], table[:, place, 3] = copy
    return table
