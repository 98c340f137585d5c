"""`InfoMeter` for a tensor env. Values stay on their device until the fragment ends."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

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


def totals(steps: Sequence[Readings], valid: Tensor, ended: Tensor) -> Totals:
    """From each step's readings, and the fragment's [T, B] flags."""
    sums: dict[str, Tensor] = {}
    for name in list(dict.fromkeys(name for step in steps for name in step))[:MOST_KEYS]:
        times = [t for t, step in enumerate(steps) if name in step]
        values = torch.stack(torch.broadcast_tensors(*(steps[t][name].to(valid.device) for t in times)))
        if name == _SUCCESS:
            sums[SUCCESSES] = torch.stack([(values * ended[times]).sum(), ended[times].sum().double()])
            sums[ENDINGS] = torch.stack([ended.sum().double(), values.new_ones(())])
            continue
        counted = {"info": values.isfinite()}
        if values.shape[1] == valid.shape[1] and not name.startswith(_ALWAYS):
            counted = {"info": counted["info"] & valid[times], "final_info": counted["info"] & ended[times]}
        for kind, where in counted.items():
            sums[f"{kind}/{name}"] = torch.stack([values.masked_fill(~where, 0).sum(), where.sum().double()])
    pairs = torch.stack(list(sums.values())).cpu().tolist() if sums else []
    return {name: pair for name, pair in zip(sums, pairs, strict=True) if pair[1]}


def _flat(info: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in info.items():
        if str(key).startswith(("_", "final_obs")):
            continue
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(f"{prefix}{key}", value)]
