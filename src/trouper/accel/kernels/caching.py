"""Keeping compiled kernels, in this process and in the user's cache folder, so that a run starts sooner."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite

from trouper.accel.kernels.compiler import Kernel

F = TypeVar("F", bound=Callable[..., Kernel])

_DIGEST_BYTES = hashlib.sha256().digest_size


def cached(write_kernel: F) -> F:
    """Decorates a function whose kernel follows from the `repr` of its arguments, which include the CPU."""

    @cache
    @wraps(write_kernel)
    def find(*arguments: Any) -> Kernel:
        key = f"{_version()} {write_kernel.__module__}.{write_kernel.__name__}{arguments}".encode()
        # Where there is no home, or it can't be written, each process compiles for itself.
        with suppress(OSError, RuntimeError):
            content = _path(key).read_bytes()
            if content[:_DIGEST_BYTES] == hashlib.sha256(key + (body := content[_DIGEST_BYTES:])).digest():
                return Kernel(body[2:], int.from_bytes(body[:2]))
        kernel = write_kernel(*arguments)
        with suppress(OSError, RuntimeError):
            body = kernel.argument_count.to_bytes(2) + kernel.object_code
            with tempfile.NamedTemporaryFile(dir=_path(key).parent, delete=False) as draft:
                draft.write(hashlib.sha256(key + body).digest() + body)
            os.replace(draft.name, _path(key))
        return kernel

    return cast(F, find)


@cache
def _version() -> str:
    """Changes whenever the same arguments might give another kernel."""
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(__file__).parents[1] / "constants.py"]
    return str(llvmlite.__version__) + hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()


def _path(key: bytes) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "trouper" / "kernels"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.getuid() or folder.stat().st_mode & 0o022:
        raise PermissionError(f"others can write to {folder}, so its code can't be trusted")
    return folder / hashlib.sha256(key).hexdigest()
