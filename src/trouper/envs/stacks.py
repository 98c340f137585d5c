"""Finding frame stacks by what an env returns, whichever wrapper or simulator made them."""

from collections.abc import Iterable
from typing import NamedTuple

from trouper.arrays import Array, Tree
from trouper.spaces import Leaf, Stacks

_DEEPEST = 64
_CHANGES_TO_BE_SURE = 16
_LEAST_CHANGES = 2


class _Guess(NamedTuple):
    leaf: Leaf
    outer_size: int
    depth: int

    def holds(self, before: Array, after: Array) -> bool:
        shape = (len(before), self.outer_size, self.depth, self.leaf.size // self.outer_size // self.depth)
        return bool((before.reshape(shape)[:, :, 1:] == after.reshape(shape)[:, :, :-1]).all())


def find_stacks(leaves: Iterable[Leaf], steps: Iterable[tuple[Tree, Tree]]) -> Stacks:
    """`steps` are observations before and after steps within episodes. It takes no more than it needs.

    A stack is a leaf whose first or last axis moves along by one frame at every step, with the newest last.
    """
    guesses = [
        _Guess(leaf, outer_size, depth)
        for leaf in leaves
        if leaf.shape
        for outer_size, length in {1: leaf.shape[0], leaf.size // leaf.shape[-1]: leaf.shape[-1]}.items()
        for depth in range(2, _DEEPEST + 1)
        if length % depth == 0
    ]
    changes = dict.fromkeys((guess.leaf.name for guess in guesses), 0)
    for before, after in steps if guesses else ():
        guesses = [guess for guess in guesses if guess.holds(before[guess.leaf.name], after[guess.leaf.name])]
        for name in changes:
            changes[name] += bool((before[name] != after[name]).any())
        if all(changes[guess.leaf.name] >= _CHANGES_TO_BE_SURE for guess in guesses):
            break
    guesses = [guess for guess in guesses if changes[guess.leaf.name] >= _LEAST_CHANGES]
    if not guesses:
        return Stacks()
    depth = max(guesses, key=lambda guess: (guess.leaf.size * guess.leaf.numpy_dtype.itemsize, guess.depth)).depth
    return Stacks(depth=depth, outer_sizes={g.leaf.name: g.outer_size for g in guesses if g.depth == depth})
