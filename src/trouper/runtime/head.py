"""The process that holds an embedded Ray, and removes every trace of it once the runner is gone.

Usage: python -m trouper.runtime.head RUNNER_PID WORKERS GPUS SCRATCH_FOLDER STORE_FOLDER STORE_BYTES

It prints the cluster's address. Closing its standard input ends it.
"""

import ctypes
import os
import select
import shutil
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress

import psutil

from trouper.machine import usable_memory

_PR_SET_CHILD_SUBREAPER = 36  # from linux/prctl.h


def start_node(workers: int, gpus: int, scratch: str, store_folder: str, store_bytes: int) -> str:
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    # The API server is what asks cloud metadata addresses where it is, even with usage statistics off.
    # `ray.init` can't leave it out, nor the two monitors that double the time to start.
    if not hasattr(Node, "start_api_server"):
        raise RuntimeError("this version of Ray can't be kept off the network; install ray==2.61.*")
    Node.start_api_server = lambda *args, **kwargs: None  # type: ignore[method-assign]
    params = RayParams(
        node_ip_address="127.0.0.1",
        num_cpus=workers,  # Ray starts this many worker processes ahead of need
        num_gpus=gpus,
        memory=usable_memory(),  # Ray would offer only what is free now, and a replay shard could wait for ever
        temp_dir=scratch,
        plasma_directory=store_folder,
        object_store_memory=store_bytes,
        include_dashboard=False,
        include_log_monitor=False,  # type: ignore[arg-type]
        no_monitor=True,
    )
    return str(Node(params, head=True, shutdown_at_exit=False, spawn_reaper=True).address)


def clean_up(scratch: str) -> None:
    deadline = time.monotonic() + 10
    while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=0.1)
    shutil.rmtree(scratch, ignore_errors=True)


def main() -> None:
    runner, workers, gpus, scratch, store_folder, store_bytes = sys.argv[1:]
    if sys.platform == "linux":  # Adopt orphans, such as a simulator whose worker died, to end them too.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # A scheduler may signal every process of a job at once. This one must stay to clean up.
    signal.signal(signal.SIGTERM, lambda *_: None)
    failed = threading.Event()

    def serve() -> None:
        try:
            print(start_node(int(workers), int(gpus), scratch, store_folder, int(store_bytes)), flush=True)
        except BaseException:
            traceback.print_exc()
            failed.set()
        threading.Event().wait()  # Ray's processes die with the thread that started them.

    threading.Thread(target=serve, daemon=True).start()
    # A fork of the runner can hold the pipe open after the runner has died, so watch the parent too.
    while os.getppid() == int(runner) and not failed.is_set() and not select.select([sys.stdin], [], [], 0.2)[0]:
        pass
    clean_up(scratch)
    os._exit(0)


if __name__ == "__main__":
    main()
