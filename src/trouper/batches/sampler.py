"""Shuffling a round into minibatches that are the same for any number of learners.

Every learner draws the same random numbers. Rows are shuffled among a few neighbours, and then given to the minibatches
in turn. So how many of a minibatch's rows each learner holds is fixed, and no learner needs another's data.
"""

import numpy as np
import torch
from torch import Tensor


def sample_steps(envs: range, all_envs: int, length: int, count: int, device: torch.device) -> list[Tensor]:
    """Gives each minibatch's rows among this learner's flattened [T, B]. Every env gives each minibatch some."""
    steps = _order(torch.rand(all_envs, length, device=device)[envs.start : envs.stop])
    rows = (steps * len(envs) + torch.arange(len(envs), device=device)[:, None]).flatten()
    return [rows[(index - envs.start * length) % count :: count].contiguous() for index in range(count)]


def sample_envs(envs: range, all_envs: int, count: int, device: torch.device) -> list[Tensor]:
    """Gives each minibatch's envs among this learner's, which should start at a multiple of `count`."""
    keys = torch.rand(all_envs, device=device)[envs.start : envs.stop]
    order = (keys.double() + torch.arange(len(envs), device=device) // count).argsort(stable=True)
    return [order[index::count].contiguous() for index in range(count)]


def _order(keys: Tensor) -> Tensor:
    """A stable argsort of torch's uniform numbers, which have 24 bits. NumPy sorts whole numbers ten times quicker."""
    if not keys.is_cpu:
        return keys.argsort(dim=-1, stable=True)
    tagged = (keys.numpy() * np.float32(2**24)).astype(np.int64) << 32 | np.arange(keys.shape[-1])
    tagged.sort()
    return torch.from_numpy(tagged & 2**32 - 1)
