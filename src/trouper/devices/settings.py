"""Which device a worker computes on, and whether this machine has it."""

import ctypes
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

DeviceName = Literal["cpu", "cuda"]
Precision = Literal["fp32", "tf32", "bf16"]
Place = str | tuple[str, int]
"""Where several learners find each other: a file, or an address and a port."""

_DEVICE_FILE = Path("/dev/nvidiactl")


@dataclass(frozen=True)
class DeviceSettings:
    name: DeviceName = "cpu"
    precision: Precision = "fp32"
    graphs: bool = False


def usable_gpus() -> int:
    return 0 if why_no_gpu() else int(sys.modules["torch"].cuda.device_count())


def has_gpu() -> bool:
    """Whether this machine has one that the user hasn't hidden, whether or not torch can use it."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and _DEVICE_FILE.exists()


def why_no_gpu() -> str:
    """Empty if torch can use one. Without NVIDIA's driver, it spares the seconds of importing torch."""
    if (driver := _driver_version()) is None:
        if _DEVICE_FILE.exists():
            return "libcuda.so.1 is not on the library path; on GKE, set LD_LIBRARY_PATH=/usr/local/nvidia/lib64"
        return "this machine has no NVIDIA driver"
    import torch

    if not torch.cuda.is_available():
        if torch.version.cuda is None:
            return f"torch {torch.__version__} was built without CUDA"
        if driver < (needed := int(torch.version.cuda.partition(".")[0])):
            return (
                f"the NVIDIA driver is for CUDA {driver}, and torch was built for CUDA {needed}; upgrade the driver"
                f"{' to 580 or later' if needed == 13 else ''}, or install a torch for CUDA {driver}"
            )
        return "torch sees no GPU (see CUDA_VISIBLE_DEVICES)"
    major, minor = torch.cuda.get_device_capability(0)
    oldest = min((int(number) for number in re.findall(r"\d+", " ".join(torch.cuda.get_arch_list()))), default=0)
    return f"the GPU is too old for torch {torch.__version__}" if 10 * major + minor < oldest else ""


def _driver_version() -> int | None:
    """Gives the newest major version of CUDA that the driver runs."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000
