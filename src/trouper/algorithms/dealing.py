"""Shuffling a round into minibatches that are the same for any number of learners.

Rows are shuffled among a few neighbours, and then dealt out in turn, like cards. So how many of a minibatch's rows
each learner holds is fixed, as a CUDA graph needs, and no learner needs another's data.
"""

import numpy as np
import torch
from torch import Tensor

from trouper.algorithms.base import Round


def deal_steps(now: Round, length: int, epochs: int, parts: int) -> list[Tensor]:
    """For each minibatch, [epochs, N] rows of this learner's flattened [T, B]. Every env gives each a share."""
    envs, place = now.envs, now.device.place
    keys = torch.rand(epochs, now.all_envs, length, generator=now.generator, device=place)
    steps = _order(keys[:, envs.start : envs.stop])
    rows = (steps * len(envs) + torch.arange(len(envs), device=place)[:, None]).flatten(1)
    return [rows[:, (part - envs.start * length) % parts :: parts].contiguous() for part in range(parts)]


def deal_envs(now: Round, epochs: int, parts: int) -> list[Tensor]:
    """For each minibatch, [epochs, N] of this learner's envs, which must start at a multiple of `parts`."""
    envs, place = now.envs, now.device.place
    keys = torch.rand(epochs, now.all_envs, generator=now.generator, device=place)[:, envs.start : envs.stop]
    order = (keys.double() + torch.arange(len(envs), device=place) // parts).argsort(dim=1, stable=True)
    return [order[:, part::parts].contiguous() for part in range(parts)]


def _order(keys: Tensor) -> Tensor:
    """A stable argsort of torch's uniform numbers, which have 24 bits. NumPy sorts whole numbers ten times quicker."""
    if not keys.is_cpu:
        return keys.argsort(dim=-1, stable=True)
    tagged = (keys.numpy() * np.float32(2**24)).astype(np.int64) << 32 | np.arange(keys.shape[-1])
    tagged.sort()
    return torch.from_numpy(tagged & 2**32 - 1)
