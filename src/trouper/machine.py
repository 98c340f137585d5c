"""What this process may use of its machine, and the settings that keep it quick and repeatable."""

import ctypes
import gc
import math
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from threadpoolctl import threadpool_limits

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_OBJECTS_BETWEEN_COLLECTIONS = 10_000
_CPU_OVERRIDES = ("ATEN_CPU_CAPABILITY", "MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS", "OPENBLAS_CORETYPE")


def usable_cpus(root: Path = Path("/")) -> int:
    """The CPUs that this process may run on, capped by its container's quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _control_groups(root, "cpu"):
        numbers = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(numbers) == 2:
            cpus = min(cpus, math.ceil(numbers[0] / numbers[1]))
    return cpus


def usable_memory(root: Path = Path("/")) -> int:
    """The machine's memory in bytes, capped by this container's limit."""
    limits = [psutil.virtual_memory().total]
    for group in _control_groups(root, "memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limits)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders and their ancestors, under version 1 or 2. Any may set the limit."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / (controller if controllers else "")
                group = Path(name.lstrip("/"))
                yield from (mount / folder for folder in (group, *group.parents))


def _numbers(*files: Path) -> list[int]:
    """The limits in these files. "max" and -1, which mean none, are left out."""
    try:
        return [int(word) for file in files for word in file.read_text().split() if word.isdigit()]
    except OSError:
        return []


def cpu_kind() -> str:
    """What decides how this process rounds its sums: the CPU's maker, and the vector instructions that are in use."""
    import numpy as np  # which the command line must not wait for

    found = np.show_config(mode="dicts")["SIMD Extensions"]
    words = [platform.machine(), *found.get("baseline", ()), *found.get("found", ())]
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        words[1:1] = next((line.split()[-1:] for line in lines if line.startswith("vendor_id")), [])
    return " ".join([*words, *(f"{name}={os.environ[name]}" for name in _CPU_OVERRIDES if name in os.environ)])


def use_one_thread() -> None:
    """Limits the BLAS, OpenMP and torch that are loaded by now. Sums depend on the number of threads."""
    threadpool_limits(1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


@contextmanager
def one_thread() -> Iterator[None]:
    """`use_one_thread` for a process that is the user's, which gets its own settings back."""
    torch = sys.modules.get("torch")
    threads = torch.get_num_threads() if torch else 0
    try:
        with threadpool_limits(1):
            use_one_thread()
            yield
    finally:
        if torch:
            torch.set_num_threads(threads)


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Gives the caller's process the gradient mode and default dtype that a worker has, and then its own again."""
    if not (torch := sys.modules.get("torch")):
        yield
        return
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(dtype)


def collect_garbage_seldom() -> None:
    """For a process that is Trouper's own. At Python's usual rate, collecting takes a quarter of torch's import."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def keep_freed_memory() -> None:
    """Stops glibc from handing each large block back to the kernel, only to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 * 2**20)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the most that glibc takes


def release_freed_memory() -> None:
    """Hands back what glibc has kept, after a rare need for much."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
