"""`InfoMeter` for a tensor env. Values stay on their device until the fragment ends."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trouper.arrays import Array
from trouper.envs.info_meter import MOST_KEYS, SUCCESS_KEY
from trouper.experience import ENDINGS, SUCCESSES, Totals

Readings = dict[str, Tensor]

_ALWAYS = "log."  # Isaac Lab's `extras["log"]`
_SUCCESS = "_success"  # No key of an env's has this name, since those that start so are passed over.


def read(info: Mapping[str, Any], keys: bool | tuple[str, ...], envs: int) -> Readings:
    """Copies of the wanted numbers: one for all envs, or one for each."""
    readings: Readings = {}
    if isinstance(success := info.get(SUCCESS_KEY), Tensor) and success.numel() == envs:
        readings[_SUCCESS] = (success.detach().flatten() > 0).double()
    for name, value in _flat(info, ""):
        wanted = name.startswith(_ALWAYS) or (keys if isinstance(keys, bool) else name in keys)
        if wanted and isinstance(value, Tensor) and value.numel() in (1, envs):
            readings[name] = value.detach().to(torch.float64, copy=True).flatten()
        elif wanted and isinstance(value, int | float | np.integer | np.floating):
            readings[name] = torch.tensor([value], dtype=torch.float64)
    return readings


def sums(steps: Sequence[Readings], valid: Tensor, ended: Tensor) -> dict[str, Tensor]:
    """Gives each number's sum and count, from each step's readings and the fragment's [T, B] flags."""
    found: dict[str, Tensor] = {}
    for name in list(dict.fromkeys(name for step in steps for name in step))[:MOST_KEYS]:
        times = [t for t, step in enumerate(steps) if name in step]
        each = (steps[t][name].to(valid.device, non_blocking=not valid.is_cpu) for t in times)
        values = torch.stack(torch.broadcast_tensors(*each))
        is_valid, has_ended = (
            x if len(times) == len(x) else torch.stack([x[t] for t in times]) for x in (valid, ended)
        )
        if name == _SUCCESS:
            found[SUCCESSES] = torch.stack([(values * has_ended).sum(), has_ended.sum().double()])
            found[ENDINGS] = torch.stack([ended.sum().double(), values.new_ones(())])
            continue
        counted = {"info": values.isfinite()}
        if values.shape[1] == valid.shape[1] and not name.startswith(_ALWAYS):
            counted = {"info": counted["info"] & is_valid, "final_info": counted["info"] & has_ended}
        for kind, where in counted.items():
            found[f"{kind}/{name}"] = torch.stack([values.masked_fill(~where, 0).sum(), where.sum().double()])
    return found


def totals(pairs: Mapping[str, Array]) -> Totals:
    """Takes the `sums`, once they are on the host."""
    return {name: pair.tolist() for name, pair in pairs.items() if pair[1]}


def _flat(info: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in info.items():
        if str(key).startswith(("_", "final_obs")):
            continue
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(f"{prefix}{key}", value)]
