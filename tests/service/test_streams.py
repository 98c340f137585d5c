"""Watching goes on through proxies and crowds."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import psutil
from rig import wait_until
from servers import HELD_JOB, QUICK_JOB, Server

import trouper
from trouper.service.servicer import MOST_WATCHERS
from trouper.v1 import job_service_pb2 as pb


class Impatient(grpc.GenericRpcHandler):
    """A proxy that resets each stream after a second, which gRPC's clients see as INTERNAL."""

    def __init__(self, channel):
        self.channel, self.resets = channel, 0

    def service(self, details):
        def relay(request, context):
            try:
                yield from self.channel.unary_stream(details.method)(request, timeout=1)
            except grpc.RpcError:
                self.resets += 1
                context.abort(grpc.StatusCode.INTERNAL, "Received RST_STREAM with error code 2")

        return grpc.unary_stream_rpc_method_handler(relay)


@contextmanager
def proxied(server):
    proxy = grpc.server(ThreadPoolExecutor(8), handlers=[handler := Impatient(server.channel)])
    address = f"127.0.0.1:{proxy.add_insecure_port('127.0.0.1:0')}"
    proxy.start()
    try:
        with trouper.Client(address) as client:
            yield client, handler
    finally:
        proxy.stop(0)


def test_a_watch_of_a_quiet_job_outlasts_resets_and_misses_nothing(caplog):
    Path("slow").touch()
    with Server("--cpus", "1") as server, proxied(server) as (client, proxy), ThreadPoolExecutor() as pool:
        first, job_id = server.client.submit(HELD_JOB), server.client.submit(QUICK_JOB)
        watched = pool.submit(lambda: [event for event in client.watch(job_id) if "progress" not in event])
        wait_until(lambda: proxy.resets >= 3 or watched.done())
        server.client.cancel(first)
        assert watched.result() == [event for event in server.client.watch(job_id) if "progress" not in event]
    assert "lost touch" not in caplog.text


def test_idle_watchers_leave_room_for_downloads_and_logs():
    Path("slow").touch()
    with Server("--cpus", "1") as server:
        server.client.wait(finished := server.client.submit(QUICK_JOB))
        held, queued = server.client.submit(HELD_JOB), server.client.submit(QUICK_JOB)
        watchers = [server.stub.WatchJob(pb.WatchJobRequest(id=queued)) for _ in range(MOST_WATCHERS)]
        assert all(next(watcher).sequence == 1 for watcher in watchers)
        assert (server.client.download(finished, "run") / "summary.json").exists()
        assert list(server.client.logs(finished))
        for watcher in watchers:
            watcher.cancel()
        server.client.cancel(held)


def test_a_runner_keeps_its_lease_thread_on_a_descriptor_above_1024():
    start = "import os, resource, runpy; resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096)); "
    start += "held = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]; "
    start += "runpy.run_module('trouper', run_name='__main__')"
    Path("slow").touch()
    server = Server()
    server.words[1:3] = ["-c", start]
    with server:
        job = server.in_mid_job(server.client.submit(HELD_JOB))
        runner = psutil.Process(job["runner"]["pid"])
        assert int(runner.cmdline()[-2]) > 1024
        assert not any("Traceback" in line for line in server.client.logs(job["id"]))
        server.kill()
        wait_until(lambda: not runner.is_running() or runner.status() == psutil.STATUS_ZOMBIE, seconds=20)
