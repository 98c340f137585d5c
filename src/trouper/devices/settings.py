"""Which device a worker computes on, and whether this machine has it."""

import ctypes
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from trouper.devices.base import Device

DeviceName = Literal["cpu", "cuda"]
Precision = Literal["fp32", "tf32", "bf16"]


@dataclass(frozen=True)
class DeviceSettings:
    name: DeviceName = "cpu"
    precision: Precision = "fp32"
    graphs: bool = False

    def open(self) -> "Device":
        from trouper.devices.base import Device
        from trouper.devices.cuda import Cuda

        return Cuda(self) if self.name == "cuda" else Device()


def usable_gpus() -> int:
    """How many GPUs torch can use here. Without NVIDIA's driver, it spares the seconds of importing torch."""
    if not _has_driver():
        return 0
    import torch

    return torch.cuda.device_count()


def why_no_gpu() -> str:
    if not _has_driver():
        return "this machine has no NVIDIA driver"
    import torch

    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    return "torch sees no GPU here (see nvidia-smi and CUDA_VISIBLE_DEVICES)"


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
