"""Times get and list on a server that stores 10,000 jobs, while 100 clients watch one that is training.

Every call carries a member's token, which takes two more reads of the store than the server's own does.
"""

import argparse
import multiprocessing
import random
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

import grpc
import numpy as np

import trouper
from trouper.service.jobs.record import Record, State
from trouper.service.stores import opened_store
from trouper.v1 import job_service_pb2 as pb
from trouper.v1.job_service_pb2_grpc import JobServiceStub

JOB = {"env": "CartPole-v1", "steps": 10**9, "resources": {"actors": 0}}
FIGURES = {"env_steps": 10**6, "steps_per_second": 5e4}
STORED = {
    "env": "CartPole-v1",
    "algorithm": "ppo",
    "started": 1e9,
    "ended": 1e9,
    "progress": {**FIGURES, "total_steps": 10**6, "episode_return": 500, "seconds_left": 0, "busy": {"actors": 0.5}},
    "summary": {**FIGURES, "updates": 2000, "mean_return": 500, "weights_sha256": "0" * 64, "restarts": 0},
}


@contextmanager
def running(*words: str) -> Iterator["subprocess.Popen[str]"]:
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def start_redis(exits: ExitStack, folder: str) -> str:
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
    options = f"--bind 127.0.0.1 --port {port} --appendonly yes --appendfsync always --dir".split()
    redis = exits.enter_context(running("redis-server", *options, folder, "--save", ""))
    next(line for line in redis.stdout or () if "Ready to accept" in line)
    return f"redis://127.0.0.1:{port}"


def watch(address: str, token: str, job_id: str, watchers: int, heard: "Synchronized[int]") -> None:
    """Each watcher has a connection of its own."""

    def one() -> None:
        for _ in trouper.Client(address, token=token).watch(job_id):
            with heard.get_lock():
                heard.value += 1

    for thread in [threading.Thread(target=one) for _ in range(watchers)]:
        thread.start()


def measure(kind: str, jobs: int, watchers: int, seconds: float) -> str:
    with ExitStack() as exits:
        folder = exits.enter_context(tempfile.TemporaryDirectory())
        redis = start_redis(exits, folder) if kind == "Redis" else None
        with opened_store(redis, Path(folder)) as store:
            for i in range(jobs):
                state = State.SUCCEEDED if i % 20 else State.FAILED
                store.add(Record(id=f"j{i}", name=f"sweep {i % 50}", state=state, reason="", **STORED), str(JOB), 1)
        Path(folder, "token").write_text(admin := secrets.token_hex())
        flags = [
            "--token-file",
            f"{folder}/token",
            "--listen",
            "127.0.0.1:0",
            "--data",
            folder,
            *(["--redis", redis] if redis else []),
        ]
        server = exits.enter_context(running(sys.executable, "-m", "trouper", "serve", *flags))
        address = next(iter(server.stdout or ())).split()[-1]
        member = trouper.Client(address, token=admin).users.add("member")
        metadata = [("authorization", f"Bearer {member}")]
        client, stub = trouper.Client(address, token=member), JobServiceStub(grpc.insecure_channel(address))
        job_id, spawn = client.submit(JOB), multiprocessing.get_context("spawn")
        heard = spawn.Value("q", 0)
        (audience := spawn.Process(target=watch, args=(address, member, job_id, watchers, heard))).start()
        exits.callback(audience.kill)
        next(event for event in client.watch(job_id) if "row" in event)

        draw, token, before = random.Random(0), "", heard.value
        times: dict[str, list[float]] = {"get": [], "list": [], "filtered": []}
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            filters = draw.choice([{"name": f"sweep {draw.randrange(50)}"}, {"states": [pb.JOB_STATE_FAILED]}])
            for name, call, request in (
                ("get", stub.GetJob, pb.GetJobRequest(id=f"j{draw.randrange(jobs)}")),
                ("filtered", stub.ListJobs, pb.ListJobsRequest(**filters)),
                ("list", stub.ListJobs, pb.ListJobsRequest(page_token=token)),  # each page in turn
            ):
                started = time.perf_counter()
                answer = call(request, metadata=metadata)
                times[name].append(1e3 * (time.perf_counter() - started))
            token = answer.next_page_token
        cells = ["{:.1f} / {:.1f}".format(*np.percentile(taken, [50, 99])) for taken in times.values()]
        return f"| {kind} | {' | '.join(cells)} | {len(times['get']):,} | {(heard.value - before) / seconds:,.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--watchers", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=30)
    options = parser.parse_args()
    print("| Store | Get, ms (p50 / p99) | List | Filtered list | Calls of each | Events sent a second |")
    for kind in ("SQLite", "Redis"):
        print(measure(kind, options.jobs, options.watchers, options.seconds), flush=True)


if __name__ == "__main__":
    main()
