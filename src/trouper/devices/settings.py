"""Which device a worker computes on, and whether this machine has it."""

import ctypes
import re
import sys
from dataclasses import dataclass
from typing import Literal

DeviceName = Literal["cpu", "cuda"]
Precision = Literal["fp32", "tf32", "bf16"]
Place = str | tuple[str, int]
"""Where several learners find each other: a file, or an address and a port."""


@dataclass(frozen=True)
class DeviceSettings:
    name: DeviceName = "cpu"
    precision: Precision = "fp32"
    graphs: bool = False


def usable_gpus() -> int:
    return 0 if why_no_gpu() else int(sys.modules["torch"].cuda.device_count())


def why_no_gpu() -> str:
    """Empty if torch can use one. Without NVIDIA's driver, it spares the seconds of importing torch."""
    if not _has_driver():
        return "this machine has no NVIDIA driver"
    import torch

    if not torch.cuda.is_available():
        if torch.version.cuda is None:
            return f"torch {torch.__version__} was built without CUDA"
        return f"torch sees no GPU, or the driver is older than CUDA {torch.version.cuda} (see CUDA_VISIBLE_DEVICES)"
    major, minor = torch.cuda.get_device_capability(0)
    oldest = min((int(number) for number in re.findall(r"\d+", " ".join(torch.cuda.get_arch_list()))), default=0)
    return f"the GPU is too old for torch {torch.__version__}" if 10 * major + minor < oldest else ""


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
