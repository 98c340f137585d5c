"""Catching a kernel that strays outside its arrays."""

import math
from contextlib import contextmanager

import torch

MARGIN = 4096


@contextmanager
def guarded_memory(monkeypatch):
    """New tensors lie amid NaNs, off any alignment, so a stray read spoils a result and a stray write is found.

    It gives a function that makes such a copy, in float32.
    """
    made = []

    def new(_, *sizes):
        shape = sizes[0] if isinstance(sizes[0], tuple) else sizes
        made.append(memory := torch.full((math.prod(shape) + 2 * MARGIN + 1,), torch.nan))
        return memory[MARGIN + 1 : -MARGIN].view(shape)

    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "new_empty", new)
        patch.setattr(torch.Tensor, "new_zeros", lambda *given: new(*given).zero_())
        yield lambda tensor: new(None, tuple(tensor.shape)).copy_(tensor)
    assert made
    assert all(own[: MARGIN + 1].isnan().all() and own[-MARGIN:].isnan().all() for own in made)
