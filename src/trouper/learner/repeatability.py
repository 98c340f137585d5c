"""Finding the operations of the user's modules whose CUDA kernels add up floats in any order."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# From the documentation of `torch.use_deterministic_algorithms`. Each is the start of an operator's name.
_BACKWARD_PASSES = (
    *("_adaptive_avg_pool", "adaptive_max_pool", "avg_pool3d", "max_pool3d", "fractional_max_pool", "grid_sampler"),
    *("upsample_linear", "upsample_bilinear", "upsample_bicubic", "upsample_trilinear", "_upsample_bi"),
    *("reflection_pad", "replication_pad", "_embedding_bag", "_ctc_loss"),
)
_FORWARD_PASSES = ("cumsum", "put", "histc", "bincount", "max_unpool2d", "max_unpool3d", "scatter_reduce")
_SCATTERED_SUMS = ("scatter_add", "index_add")  # which repeat as long as no place gets several numbers


def unrepeatable_operations(function: Callable[[], Tensor], parameters: list[Tensor]) -> list[str]:
    """Runs a forward and a backward pass on the CPU, and names the operations that wouldn't repeat on a GPU."""
    with _Watcher() as watcher, torch.enable_grad():
        if (outputs := function()).requires_grad:
            torch.autograd.grad(outputs.sum(), [own for own in parameters if own.requires_grad], allow_unused=True)
    return sorted(watcher.found)


class _Watcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.found: set[str] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch would spend two seconds on importing its compiler."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.removesuffix("_")
        is_listed = name in _FORWARD_PASSES or (name.startswith(_BACKWARD_PASSES) and "backward" in name)
        if (is_listed or (name in _SCATTERED_SUMS and _adds_twice(name, *args[:4]))) and args[0].is_floating_point():
            self.found.add(name)
        return func(*args, **(kwargs or {}))


def _adds_twice(name: str, target: Tensor, axis: int, indices: Tensor, values: Tensor) -> bool:
    counts = getattr(torch, name)(torch.zeros_like(target), axis, indices, torch.ones_like(values))
    return bool((counts > 1).any())
