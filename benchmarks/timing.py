"""Running one contender's script, and summing up several such runs."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

_PATIENCE_SECONDS, _LOOK_SECONDS = 900, 0.5


class Timing(NamedTuple):
    env_steps: int  # like the next two, in the timed window
    seconds: float
    updates: int
    whole_seconds: float  # from launch to exit
    peak_bytes: int  # 0 unless it was weighed, which takes time from the run

    @property
    def rate(self) -> float:
        return self.env_steps / self.seconds


class Failed(Exception):
    pass


def timed(command: Sequence[object], weighed: bool = False) -> Timing:
    """The command's last line of output is the JSON of peers/protocol.py."""
    with tempfile.TemporaryDirectory() as folder:
        output, errors, peak = Path(folder, "output"), Path(folder, "errors"), 0
        with output.open("w") as out, errors.open("w") as err:
            started = time.perf_counter()
            process = psutil.Popen(list(map(str, command)), cwd=folder, stdout=out, stderr=err, env=_environment())
            while (code := _wait(process)) is None:
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(map(_bytes, family))) if weighed else 0
                if time.perf_counter() - started > _PATIENCE_SECONDS:
                    for member in family:
                        with suppress(psutil.Error):
                            member.kill()
            whole = time.perf_counter() - started
        if code:
            raise Failed(f"{' '.join(map(str, command))} exited with {code}:\n{errors.read_text()[-2000:]}")
        return Timing(**json.loads(output.read_text().splitlines()[-1]), whole_seconds=whole, peak_bytes=peak)


def spread(values: Sequence[float], style: str) -> str:
    return f"{median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def _wait(process: psutil.Popen) -> int | None:
    with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
        return int(process.wait(_LOOK_SECONDS))
    return None


def _bytes(process: psutil.Process) -> int:
    """With shared pages divided among those that share them."""
    with suppress(psutil.Error):
        return int(process.memory_full_info().pss)
    return 0


def _environment() -> dict[str, str]:
    return {**os.environ, "RAY_USAGE_STATS_ENABLED": "0", "WANDB_MODE": "disabled"}
