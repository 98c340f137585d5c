"""The process of one of a sweep's runs on this machine.

It reads its task from the first line of its standard input. When that input closes, the sweep has gone, so it saves
and stops.
"""

import json
import os
import signal
import sys
import threading
from pathlib import Path

from trouper.api.training import Launch, rehearse, resume_folder, train_draft
from trouper.errors import JobError, RunError
from trouper.service.scheduling.demand import demand_of
from trouper.spec import syntax
from trouper.spec.draft import Draft
from trouper.storage.run_folder import RunFolder
from trouper.telemetry.display import show_warnings

ERROR = "\nerror: "
_SECONDS_TO_SAVE = 120  # for the process that an earlier sweep left


def _stop_with_the_sweep() -> None:
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def _work(text: str, folder: str | None, out: str | None) -> None:
    """With no `out`, it prints the job's demand, with the bytes that its replay needs."""
    draft = Draft(syntax.parse(text, "the job").data, "", Path(folder) if folder else None)
    if out is None:
        plan = rehearse(draft.job(), draft.folder, "elsewhere")
        memory = plan.bytes_in_flight + sum(shard.memory for shard in plan.replay_shards)
        print(f"\n{demand_of(plan.job).but(memory=memory).model_dump_json()}")
    elif (run := RunFolder(out)).job_file.exists():
        run.wait_until_free(_SECONDS_TO_SAVE)
        resume_folder(run, (), Launch(), draft.folder)
    else:
        train_draft(draft, out, Launch())


def main() -> None:
    task, status = json.loads(sys.stdin.buffer.readline()), 0
    threading.Thread(target=_stop_with_the_sweep, daemon=True).start()
    show_warnings()
    try:
        _work(**task)
    except (JobError, RunError) as error:
        print(f"{ERROR}{error}", file=sys.stderr)
        status = 2 if isinstance(error, JobError) else 1
    sys.stdout.flush()
    os._exit(status)  # without waiting for an env's threads


if __name__ == "__main__":
    main()
