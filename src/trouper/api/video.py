"""Writing an env's frames to an MP4 or a GIF."""

import ctypes.util
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from trouper.arrays import Array
from trouper.errors import JobError, RunError
from trouper.extras import import_extra
from trouper.storage.files import replacing

Film = Callable[[Array, float], None]
"""Takes a frame [height, width, 3] of uint8, and the frames a second."""

_ENCODINGS = {
    ".mp4": ("-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-pix_fmt", "yuv420p", "-f", "mp4"),  # which players all take
    # A palette for each frame, so that no frame is held back. Viewers slow down a GIF of over 50 frames a second.
    ".gif": (
        "-vf",
        "fps='min(source_fps,50)',split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1",
        "-f",
        "gif",
    ),
}


def render_without_a_screen() -> None:
    """Call it before the env's libraries are imported."""
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if sys.platform == "linux" and not os.environ.get("DISPLAY") and not os.environ.get("WAYLAND_DISPLAY"):
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        if backend := next((name.lower() for name in ("OSMesa", "EGL") if ctypes.util.find_library(name)), None):
            os.environ.setdefault("MUJOCO_GL", backend)


@contextmanager
def filming(file: Path) -> Iterator[Film]:
    """Streams the frames through ffmpeg. `file` appears only if all goes well."""
    if not (encoding := _ENCODINGS.get(file.suffix.lower())):
        raise JobError(f"--video takes a file that ends in .mp4 or .gif, not {file.name!r}")
    ffmpeg = shutil.which("ffmpeg") or import_extra("imageio_ffmpeg", "video", "--video").get_ffmpeg_exe()
    with replacing(file, "--video") as draft, tempfile.TemporaryFile("w+") as errors:
        with suppress(BrokenPipeError), ExitStack() as exits:
            started: list[tuple[subprocess.Popen[bytes], tuple[int, ...]]] = []

            def add(frame: Array, rate: float) -> None:
                if not started:
                    source = ("-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{frame.shape[1]}x{frame.shape[0]}")
                    command = [
                        ffmpeg,
                        "-v",
                        "error",
                        *source,
                        "-r",
                        f"{rate:g}",
                        "-i",
                        "-",
                        *encoding,
                        "-y",
                        f"file:{draft}",
                    ]
                    process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=errors)
                    started.append((exits.enter_context(process), frame.shape))
                process, shape = started[0]
                if frame.shape != shape:
                    raise JobError(f"render() gave a frame of shape {frame.shape} after one of {shape}")
                assert process.stdin is not None
                with suppress(BrokenPipeError):  # ffmpeg has failed, and its message follows
                    process.stdin.write(frame.tobytes())

            yield add
        if started[0][0].wait():
            errors.seek(0)
            raise RunError(f"ffmpeg failed to write {file}: {errors.read()[-1000:]}")
