"""Training a sweep's runs on this machine, each in a process of its own."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from trouper.algorithms.configs import OWN, kind_of
from trouper.devices.settings import usable_gpus
from trouper.machine import usable_cpus, usable_memory
from trouper.service.jobs.grants import Demand, Grant
from trouper.service.jobs.server_context import python
from trouper.service.jobs.subprocesses import ending, kill_group
from trouper.service.scheduling.demand import demand_of
from trouper.service.scheduling.stock import gpu_loads, gpus_with_room
from trouper.spec.draft import Draft
from trouper.storage.run_folder import RunFolder
from trouper.sweep.executor import Ending
from trouper.sweep.state import Trial
from trouper.sweep.worker import ERROR

_PROCESS_BYTES, _MEMORY_SHARE = 600 * 2**20, 0.9
_SECONDS_TO_MEASURE, _LONGEST_REASON = 120, 2000


@dataclass
class _Run:
    process: "subprocess.Popen[bytes]"
    grant: Grant


class LocalExecutor:
    def __init__(self, folder: Path, parallel: int | None) -> None:
        """With `parallel`, that many run at once, whether or not they fit."""
        self._folder, self._parallel, self._runs = folder, parallel, dict[str, _Run]()
        self._gpus, self._measured = usable_gpus(), dict[str, Demand | None]()

    def has_room(self, draft: Draft) -> bool:
        if self._parallel or not self._runs:
            return len(self._runs) < (self._parallel or 1)
        demand, grants = self._demand(draft), [run.grant for run in self._runs.values()]
        return (
            demand.cpus + sum(grant.cpus for grant in grants) <= usable_cpus()
            and demand.gpus <= len(gpus_with_room(gpu_loads(self._gpus, grants), demand.gpu_share))
            and demand.memory + sum(grant.memory for grant in grants) <= _MEMORY_SHARE * usable_memory()
        )

    def start(self, trial: Trial, draft: Draft, parent: Trial | None) -> None:
        demand, grants = self._demand(draft), [run.grant for run in self._runs.values()]
        if parent:
            draft.override({"continue_from": {"run": str(self._folder / parent.name), "checkpoint": parent.env_steps}})
        busy = [gpu for grant in grants for gpu in grant.gpus]
        # With `parallel`, a run starts even if no GPU has room.
        best_first = [
            *gpus_with_room(gpu_loads(self._gpus, grants), demand.gpu_share),
            *sorted(range(self._gpus), key=busy.count),
        ]
        gpus = tuple(dict.fromkeys(best_first))[: demand.gpus]
        self._log(trial).parent.mkdir(exist_ok=True)
        with self._log(trial).open("ab") as log:
            process = _launch(draft, self._folder / trial.name, log, gpus)
        grant = Grant(pool="", cpus=demand.cpus, gpus=gpus, gpu_share=demand.gpu_share, memory=demand.memory)
        self._runs[trial.name] = _Run(process, grant)

    def ending(self, trial: Trial) -> Ending | None:
        if (status := self._runs[trial.name].process.poll()) is None:
            return None
        _reap(self._runs.pop(trial.name).process)
        if status == 0:
            return Ending()
        _, found, error = self._log(trial).read_text(errors="replace").rpartition(ERROR)
        if found and status in (1, 2):
            return Ending(error.strip()[:_LONGEST_REASON], refused=status == 2)
        return Ending(f"its process {ending(status)}; see {self._log(trial)}", lost=True)

    def rows(self, trial: Trial) -> list[dict[str, Any]]:
        return RunFolder(self._folder / trial.name).rows()

    def output(self, trial: Trial) -> Iterator[str]:
        with suppress(FileNotFoundError), self._log(trial).open(errors="replace") as log:
            yield from log

    def stop(self, trial: Trial) -> None:
        self._runs[trial.name].process.terminate()

    def close(self) -> None:
        """Each run saves first, unless this is interrupted too."""
        try:
            for run in self._runs.values():
                run.process.terminate()
            for run in self._runs.values():
                run.process.wait()
        finally:
            while self._runs:
                _reap(self._runs.popitem()[1].process)

    def _demand(self, draft: Draft) -> Demand:
        job = _settled(draft).job()
        demand, sizes = demand_of(job), {"env", "replay", "rollout", "dataset", "steps"}
        may_vary = job.replay or kind_of(job.algorithm) in (OWN, "auto")
        if has_gpus := self._gpus and demand.gpus:
            sizes |= {"network", "resources"}
        if (may_vary or has_gpus) and not self._parallel:
            keys = job.algorithm.model_dump_json(
                include={"name", "batch_size", "minibatches"} if has_gpus else {"name"}
            )
            if (kind := job.model_dump_json(include=sizes) + keys) not in self._measured:
                self._measured[kind] = _measure(draft)
            if measured := self._measured[kind]:
                demand = measured.but(cpus=demand.cpus)
        return demand.but(gpus=min(self._gpus, demand.gpus), memory=demand.memory + _PROCESS_BYTES * demand.cpus)

    def _log(self, trial: Trial) -> Path:
        return self._folder / "logs" / f"{trial.name}.log"


def _measure(draft: Draft) -> Demand | None:
    """A replay's size and the need for a GPU follow from the env, which could hang or exit if it were built here."""
    with tempfile.TemporaryFile() as output, suppress(subprocess.TimeoutExpired, ValueError, IndexError):
        process = _launch(draft, None, output, ())
        try:
            process.wait(_SECONDS_TO_MEASURE)
        finally:
            _reap(process)
        output.seek(0)
        return None if process.returncode else Demand.model_validate_json(output.read().split()[-1])
    return None


def _settled(draft: Draft) -> Draft:
    """Runs side by side use the CPUs better than actors do, and the weights are the same."""
    resources = draft.job().resources
    return draft.override({"resources.actors": 0} if resources.actors == "auto" and resources.learners == 1 else {})


def _launch(draft: Draft, out: Path | None, output: IO[bytes], gpus: tuple[int, ...]) -> "subprocess.Popen[bytes]":
    environment, visible = dict(os.environ), os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible[gpu] if any(visible) else str(gpu) for gpu in gpus)
    process = subprocess.Popen(
        python("trouper.sweep.worker"),
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=subprocess.STDOUT,
        env=environment,
        start_new_session=True,  # A terminal's Ctrl-C is for the sweep, which passes it on.
    )
    task = {"text": draft.text(), "folder": draft.folder and str(draft.folder), "out": out and str(out)}
    assert process.stdin
    with suppress(BrokenPipeError):
        process.stdin.write(json.dumps(task).encode() + b"\n")
        process.stdin.flush()
    return process


def _reap(process: "subprocess.Popen[bytes]") -> None:
    kill_group(process)
    assert process.stdin
    with suppress(BrokenPipeError):
        process.stdin.close()
