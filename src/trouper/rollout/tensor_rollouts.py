"""The steps of a tensor shard's fragment while they are on its device, and what the host needs to know of them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trouper.arrays import mapped
from trouper.devices.base import Device
from trouper.devices.recording import tensors_in
from trouper.devices.tensors import nth_true
from trouper.envs.tensor import meter
from trouper.envs.tensor.driver import Moment, Step, Tensors
from trouper.experience import RECENT_EPISODES, Episodes, Totals
from trouper.spaces import MASK, Spaces

PARTIAL = -(2.0**40)
"""The length at which an episode starts if it began part of the way through. It stays negative, so none is logged."""


class Steps(NamedTuple):
    moments: Moment  # [T + 1, B, ...]
    outcomes: Step  # [T, B, ...], like the next three
    actions: Tensor
    log_probs: Tensor
    rewards: Tensor  # to learn from
    sums: Tensor  # [T, 3, B]: each open episode's return, length and discounted return, with the step counted
    extras: Tensors


class Summary(NamedTuple):
    is_sound: bool  # by a quick test, which may raise a false alarm
    valid_steps: int
    endings: int
    episodes: Episodes
    info: Totals


def stacked(rows: list[Any]) -> Any:
    """From a list of like nests to one nest of tensors [len(rows), ...]."""
    stacks = map(torch.stack, zip(*map(tensors_in, rows), strict=True))
    return mapped(lambda _: next(stacks), rows[0])


def joined(parts: Iterable[Steps], length: int) -> Steps:
    """Copies each part into its place as it comes, so that they are never all in memory beside the whole."""
    whole, first = None, 0
    for part in parts:
        if (more := length - len(part.actions)) == 0:
            return part
        whole = whole or mapped(lambda x, more=more: x.new_empty(len(x) + more, *x.shape[1:]), part)  # type: ignore[misc]
        sources = tensors_in(part)
        torch._foreach_copy_(
            [own[first : first + len(x)] for own, x in zip(tensors_in(whole), sources, strict=True)], sources
        )
        first += len(part.actions)
        del part, sources
    assert whole
    return whole


def summarise(steps: Steps, readings: list[meter.Readings], spaces: Spaces, device: Device) -> Summary:
    """Waits for the device, once. Only counts, the latest episodes and `info` come to the host."""
    valid, ended = steps.moments.live[:-1], steps.outcomes.terminated | steps.outcomes.truncated
    logged = ended & (steps.sums[:, 1] > 0)
    counts = torch.stack([_looks_sound(steps, ended, spaces, device).long(), valid.sum(), ended.sum(), logged.sum()])
    ranks = counts[3] + torch.arange(-RECENT_EPISODES, 0, device=device.place)
    times, envs = nth_true(logged, ranks).unbind(1)
    wanted = counts, times, steps.sums[times, :2, envs], meter.sums(readings, valid, ended)
    numbers, ended_at, sums, info = device.download(wanted)
    is_sound, valid_steps, endings, episodes = numbers.tolist()
    real = slice(max(0, RECENT_EPISODES - episodes), None)
    returns, lengths = sums[real].T.copy()
    latest = Episodes(ended_at[real].copy(), returns, lengths.astype(np.int64), episodes - len(returns))
    return Summary(bool(is_sound), valid_steps, endings, latest, meter.totals(info))


def final_observations(steps: Steps, endings: int) -> Tensors:
    ended = steps.outcomes.terminated | steps.outcomes.truncated
    times, envs = nth_true(ended, torch.arange(endings, device=ended.device)).unbind(1)
    return {name: values[times, envs] for name, values in steps.outcomes.finals.items()}


def _looks_sound(steps: Steps, ended: Tensor, spaces: Spaces, device: Device) -> Tensor:
    observations, live = steps.moments
    checks = [steps.outcomes.rewards.float().sum().isfinite()]
    for leaf in spaces.inputs:
        for values, matters in ((observations[leaf.name], None), (steps.outcomes.finals[leaf.name], ended)):
            rows = values.reshape(-1, leaf.size)
            if leaf.kind == "category":
                starts, sizes = device.upload(np.array([leaf.starts, leaf.sizes]))
                is_fine = ((rows >= starts) & (rows < starts + sizes)).all(1)
            elif values.is_floating_point():
                is_fine = rows.sum(1).isfinite()
            else:
                continue
            checks.append((is_fine if matters is None else is_fine | ~matters.flatten()).all())
    if MASK in observations:
        checks += [(options.any(2) | ~live).all() for options in observations[MASK].split(list(spaces.action.sizes), 2)]
    return torch.stack(checks).all()
