"""Finding frame stacks by what an env returns, whichever wrapper or simulator made them."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from trouper.arrays import Array, Tree
from trouper.spaces import Leaf, Stacks

_DEEPEST = 64
_LEAST_CHANGES = 2
_MOST_FURTHER_ROWS = 0.15  # for each step

Step = tuple[Tree, Tree, Array]
"""Some envs' observations before and after a step, and which of them it ended."""


class _Guess(NamedTuple):
    leaf: Leaf
    outer_size: int
    depth: int

    def holds(self, before: Array, after: Array) -> bool:
        shape = (len(before), self.outer_size, self.depth, self.leaf.size // self.outer_size // self.depth)
        return bool((before.reshape(shape)[:, :, 1:] == after.reshape(shape)[:, :, :-1]).all())


def find_stacks(leaves: Iterable[Leaf], steps: Iterable[Step]) -> Stacks:
    """A stack is a leaf whose first or last axis moves along by one frame at every step, with the newest last.

    It takes no more steps than it needs, and finds nothing where sharing frames would cost the replay many rows.
    """
    guesses = [
        _Guess(leaf, outer_size, depth)
        for leaf in leaves
        if leaf.shape
        for outer_size, length in {1: leaf.shape[0], leaf.size // leaf.shape[-1]: leaf.shape[-1]}.items()
        for depth in range(2, _DEEPEST + 1)
        if length % depth == 0
    ]
    changes, first, taken, endings = dict.fromkeys((guess.leaf.name for guess in guesses), 0), None, 0, 0
    for before, after, ended in steps if guesses else ():
        first, taken, endings = first or before, taken + len(ended), endings + int(ended.sum())
        pairs = {name: (before[name][~ended], after[name][~ended]) for name in changes}
        guesses = [guess for guess in guesses if guess.holds(*pairs[guess.leaf.name])]
        changes = {name: count + (not np.array_equal(*pairs[name])) for name, count in changes.items()}
        if not guesses:
            break
    guesses = [guess for guess in guesses if changes[guess.leaf.name] >= _LEAST_CHANGES]
    if not guesses or first is None:
        return Stacks()
    depth = max(guesses, key=lambda guess: (guess.leaf.size * guess.leaf.numpy_dtype.itemsize, guess.depth)).depth
    stacks = Stacks(depth=depth, outer_sizes={g.leaf.name: g.outer_size for g in guesses if g.depth == depth})
    # An episode's first stack takes a further row for each change between its frames.
    openings = [stacks.split(name, first[name]) for name in stacks.outer_sizes]
    further_rows = max((frames[:, :, 1:] != frames[:, :, :-1]).any((0, 1, 3)).sum() for frames in openings)
    return stacks if further_rows * endings <= _MOST_FURTHER_ROWS * taken else Stacks()
