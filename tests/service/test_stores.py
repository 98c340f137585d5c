"""A store that is full, forgetful, shared or failing over loses no job in silence."""

import shutil
import socket
import subprocess
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from rig import command, wait_until
from servers import HELD_JOB, QUICK_JOB, Redis, Relay, Server, fetch

import trouper
from trouper.service.jobs.errors import Outage
from trouper.service.jobs.grants import Grant
from trouper.service.jobs.record import Record
from trouper.service.jobs.redis_backend import RedisBackend
from trouper.service.jobs.sqlite_backend import SqliteBackend
from trouper.service.jobs.store import Store
from trouper.service.users.audit import Change


def is_up(server):
    return "trouper_store_up 1.0" in fetch(f"http://{server.metrics_address}/metrics").splitlines()


def is_serving(server):
    answer = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest())
    return answer.status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["--appendonly", "no"], "set appendonly yes"),
        (["--appendonly", "no", "--rename-command", "CONFIG", ""], "set appendonly yes"),
        (["--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lru"], "set it to noeviction"),
    ],
)
def test_a_redis_that_may_lose_jobs_is_refused(program, settings, words):
    with Redis(program("redis-server"), ".", *settings) as redis:
        refusal = command("serve", "--listen", "127.0.0.1:0", "--data", "data", "--redis", redis.url)
    assert (refusal.returncode, words in refusal.stderr, "--allow-volatile-redis" in refusal.stderr) == (2, True, True)


def test_a_store_that_comes_back_empty_is_noticed_by_its_server_and_by_the_next(program):
    with Redis(program("redis-server"), ".", "--appendonly", "no") as redis:
        with Server("--redis", redis.url, "--allow-volatile-redis", "--metrics", "127.0.0.1:0") as server:
            assert is_up(server)
            redis.kill()
            redis.start()
            wait_until(lambda: "has come back empty" in server.log and not is_serving(server))
            assert not is_up(server)
            assert redis.tell("KEYS", "*") == []
        redis.tell("CONFIG", "SET", "appendonly", "yes")
        refusal = command("serve", "--listen", "127.0.0.1:0", "--data", "data", "--redis", redis.url)
        assert (refusal.returncode, "show that it was in use" in refusal.stderr) == (2, True)
        next(Path("data/runs").glob(".store-*")).unlink()
        with Server("--redis", redis.url) as server:
            assert server.client.list() == []


def test_an_emptied_store_says_so_in_place_of_no_such_job(redis_server):
    with closing(RedisBackend(redis_server.url)) as backend:
        (store := Store(backend)).add(Record(id="a"), "", 10)
        redis_server.tell("FLUSHALL")
        for call in (
            lambda: store.get("a"),
            lambda: store.page([], "", None, 5),
            lambda: store.add(Record(id="b"), "", 10),
        ):
            with pytest.raises(Outage, match="come back empty"):
                call()


def require_that_room_can_be_made(server, fill, empty):
    Path("slow").touch()
    ended = server.client.submit(QUICK_JOB)
    server.client.wait(ended)
    server.in_mid_job(running := server.client.submit(HELD_JOB))
    queued = server.client.submit(HELD_JOB)
    fill()
    assert (is_up(server), is_serving(server)) == (False, True)
    with pytest.raises(trouper.JobError, match="make room with `trouper jobs delete`"):
        server.client.submit(QUICK_JOB)
    assert server.client.cancel(queued)["state"] == "CANCELLED"
    with suppress(trouper.RunError):  # On a full disk, it can't save.
        server.client.cancel(running)
    for job_id in (ended, running, queued):
        server.client.delete(job_id)
    assert server.client.list() == []
    empty()
    assert is_up(server)
    assert server.client.wait(server.client.submit(QUICK_JOB))["state"] == "SUCCEEDED"


def test_jobs_can_be_cancelled_and_deleted_at_maxmemory(redis_server):
    with Server("--redis", redis_server.url, "--metrics", "127.0.0.1:0", "--cpus", "1") as server:
        require_that_room_can_be_made(
            server,
            lambda: redis_server.tell("CONFIG", "SET", "maxmemory", "1"),
            lambda: redis_server.tell("CONFIG", "SET", "maxmemory", "0"),
        )


def test_jobs_can_be_cancelled_and_deleted_on_a_full_disk(program):
    unshare = [program("unshare"), "--user", "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs user namespaces")
    Path("data").mkdir()
    server = Server("--metrics", "127.0.0.1:0", "--cpus", "1")
    server.words = [*unshare, "sh", "-c", 'mount -t tmpfs -o size=48m disk data && exec "$@"', "-", *server.words]
    with server:
        filler = Path(f"/proc/{server.process.pid}/root{Path.cwd()}/data/filler")

        def fill():
            with suppress(OSError), filler.open("ab", buffering=0) as file:
                while True:
                    file.write(bytes(4096))
            assert shutil.disk_usage(filler.parent).free < 2**20

        require_that_room_can_be_made(server, fill, filler.unlink)


@contextmanager
def relayed(redis):
    with (
        closing(Relay(redis.port)) as relay,
        closing(RedisBackend(redis.url.replace(str(redis.port), str(relay.port)))) as backend,
    ):
        yield relay, backend


def test_after_a_failover_the_store_is_down_only_until_it_has_reconnected(program, redis_server):
    Path("second").mkdir()
    following = ["--replicaof", "127.0.0.1", redis_server.port, "--masterauth", Redis.PASSWORD]
    redis_server.tell("CONFIG", "SET", "repl-diskless-sync-delay", "0")
    with relayed(redis_server) as (relay, backend), Redis(program("redis-server"), "second", *following) as second:
        (store := Store(backend)).add(Record(id="a"), "", 10)
        wait_until(lambda: second.tell("INFO", "replication")["master_link_status"] == "up")
        wait_until(lambda: second.tell("EXISTS", "trouper:job/a"))
        second.tell("REPLICAOF", "NO", "ONE")
        redis_server.tell("REPLICAOF", "127.0.0.1", second.port)
        relay.target = second.port
        with pytest.raises(Outage, match="read only"):
            store.require_writable()
        assert store.change("a", Record.cancelled).state == "CANCELLED"


def test_a_write_whose_answer_is_lost_counts_as_done(redis_server):
    with relayed(redis_server) as (relay, backend):
        (store := Store(backend)).add(Record(id="a"), "", 10)
        relay.loses_answer_to = b"EVAL"
        claim = partial(Record.claimed, server="server", seconds=60, grant=Grant(pool="here", cpus=1))
        assert store.allocate(store.running(), {"a": claim})[0].attempts == 1
        assert relay.loses_answer_to is None
        store.change("a", lambda job, now: job.cancelled(now).stopped(now))
        relay.loses_answer_to = b"EVAL"
        store.delete("a", Change(user="admin", action="deleted job", target="a"))
        assert (relay.loses_answer_to, store.page([], "", None, 5)) == (None, ([], 0))


def test_a_sqlite_store_is_refused_while_another_host_has_it_open(monkeypatch, tmp_path):
    with closing(SqliteBackend(tmp_path / "jobs")) as first:
        Store(first).add(Record(id="a"), "", 10)
        monkeypatch.setattr(socket, "gethostname", lambda: "another")
        with pytest.raises(trouper.JobError, match="can't be shared between hosts"):
            SqliteBackend(tmp_path / "jobs")
    (tmp_path / "jobs-host").write_text("crashed 1700000000.0")
    with closing(SqliteBackend(tmp_path / "jobs")) as second:
        assert Store(second).get("a").id == "a"
