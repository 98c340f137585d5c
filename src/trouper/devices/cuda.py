"""An NVIDIA GPU. Each process uses the first one that it can see, which on Ray is the one that it was given."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from trouper.arrays import ALIGNMENT, Array, mapped
from trouper.devices.base import Device, F
from trouper.devices.graphs import Graphed
from trouper.devices.settings import DeviceSettings, why_no_gpu
from trouper.devices.tensors import torch_dtype
from trouper.errors import RunError


class Cuda(Device):
    place = torch.device("cuda", 0)

    def __init__(self, settings: DeviceSettings) -> None:
        if why := why_no_gpu():
            raise RunError(f"a worker needs CUDA, but on its node {why}; set resources.device=cpu")
        torch.cuda.init()
        torch.cuda.set_device(self.place)
        self._settings, self.has_graphs = settings, settings.graphs
        self._copies = torch.cuda.Stream(priority=-1)  # from another pool than the streams that graphs capture
        self._buffers = [_Pinned(), _Pinned()]

    def upload(self, nest: Any) -> Any:
        """In one copy from pinned memory, on a stream of its own, so that it overlaps the work launched before it.

        The host fills one buffer while the other is being read. Nothing is converted, so pixels travel as bytes.
        """
        arrays: list[Array] = []
        mapped(lambda x: arrays.append(x) if isinstance(x, np.ndarray) else None, nest)
        if not arrays:
            return nest
        sizes = [array.size * torch_dtype(array.dtype).itemsize for array in arrays]
        starts = np.cumsum([0, *(size + -size % ALIGNMENT for size in sizes)]).tolist()

        def views(memory: Tensor) -> Iterator[Tensor]:
            for array, start, size in zip(arrays, starts, sizes, strict=False):
                yield memory[start : start + size].view(torch_dtype(array.dtype)).view(array.shape)

        self._buffers.reverse()
        pinned = self._buffers[0].take(starts[-1])
        for array, view in zip(arrays, views(pinned), strict=True):
            view.numpy()[...] = array
        with torch.cuda.stream(self._copies):
            uploaded = pinned.to(self.place, non_blocking=True)
            self._buffers[0].read.record()
        torch.cuda.current_stream().wait_stream(self._copies)
        uploaded.record_stream(torch.cuda.current_stream())
        tensors = views(uploaded)
        return mapped(lambda x: next(tensors) if isinstance(x, np.ndarray) else x, nest)

    def download(self, nest: Any) -> Any:
        pinned = mapped(lambda x: x.detach().to("cpu", non_blocking=True) if isinstance(x, Tensor) else x, nest)
        torch.cuda.current_stream().synchronize()
        return mapped(lambda x: x.numpy().copy() if isinstance(x, Tensor) else x, pinned)

    @contextmanager
    def computing(self) -> Iterator[None]:
        cudnn: Any = torch.backends.cudnn
        precision = "ieee" if self._settings.precision == "fp32" else "tf32"
        wanted: list[tuple[Any, str, Any]] = [
            (owner, "fp32_precision", precision) for owner in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn)
        ]
        wanted += [(cudnn, "benchmark", False), (cudnn, "deterministic", True)]
        before = [getattr(owner, name) for owner, name, _ in wanted]
        try:
            for setting in wanted:
                setattr(*setting)
            with sdpa_kernel(SDPBackend.MATH):  # The fused kernels of attention add up their gradients in any order.
                yield
        except torch.OutOfMemoryError as error:
            raise RunError(
                f"{str(error).split('. ')[0]}; lower rollout.envs_per_shard, rollout.length or replay.capacity, or "
                "raise algorithm.minibatches"
            ) from None
        finally:
            for (owner, name, _), value in zip(wanted, before, strict=True):
                setattr(owner, name, value)

    def graphed(self, function: F) -> F:
        return cast(F, Graphed(function)) if self.has_graphs else function

    def can_capture(self, function: Callable[[], object]) -> bool:
        """What rules a capture out is a wait for the device, which torch can be told to refuse."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            torch.cuda.set_sync_debug_mode("error")
        try:
            function()
        except RuntimeError:  # Any other cause will come again.
            return False
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return True

    def busy(self) -> bool:
        return not torch.cuda.current_stream().query()

    def global_generators(self) -> list[torch.Generator]:
        return [torch.default_generator, *torch.cuda.default_generators[:1]]


class _Pinned:
    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8)
        self.read = torch.cuda.Event()

    def take(self, size: int) -> Tensor:
        """Waits for its last copy, and for nothing else that the GPU is doing."""
        self.read.synchronize()
        if len(self._memory) < size:
            self._memory = torch.empty(size + size // 8, dtype=torch.uint8).pin_memory()
        return self._memory[:size]
