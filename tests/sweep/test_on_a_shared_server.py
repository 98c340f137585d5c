"""A user's quota or token, or a full disk, costs a sweep none of its runs."""

import errno
import json
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from rig import TROUPER, environment, small_job, wait_until
from servers import HELD_JOB, Server

import trouper
from trouper.client import downloads
from trouper.sweep import command

JOB = small_job("CartPole-v1", steps=32)
SEARCH = {"space": {"algorithm.lr": {"low": 1e-4, "high": 1e-2}}, "trials": 2}
pytestmark = pytest.mark.long


@pytest.fixture
def server():
    with Server("--cpus", "1", TROUPER_TOKEN="token-of-a-test") as server:
        yield server


@contextmanager
def sweeping(server, token, definition, *flags):
    Path("sweep.json").write_text(json.dumps(definition))
    words = [*TROUPER, "sweep", "sweep.json", "--server", server.address, "--out", "out", *flags]
    with open("log", "w") as log, subprocess.Popen(words, env=environment(TROUPER_TOKEN=token), stderr=log) as process:
        try:
            yield process
        finally:
            process.kill()


def said():
    return Path("log").read_text()


def states():
    return [trial["state"] for trial in json.loads(Path("out/sweep.json").read_text())["trials"]]


def test_a_sweep_waits_for_room_in_its_users_part_of_the_queue(server):
    token, grid = server.client.users.add("ada", queued=1), {"job": JOB, "seeds": [1, 2, 3]}
    with sweeping(server, token, grid, "--parallel", "3", "--priority", "-7") as sweep:
        assert (sweep.wait(240), "the sweep waits" in said()) == (0, True), said()
    assert [(job["state"], job["priority"]) for job in server.client.list()] == [("SUCCEEDED", -7)] * 3


def test_a_search_waits_for_room_in_its_users_storage(server):
    token = server.client.users.add("ada", storage_bytes=1000)
    with sweeping(server, token, {"job": JOB, "search": SEARCH}, "--parallel", "1") as sweep:
        wait_until(lambda: "the sweep waits" in said() or sweep.poll() is not None)
        assert "trouper jobs delete" in said()
        server.client.users.update("ada", storage_bytes=None)
        assert sweep.wait(240) == 0, said()
    assert states() == ["succeeded"] * 2


def test_a_search_stops_for_a_revoked_token_or_a_lowered_quota_and_goes_on_with_the_same_jobs(server):
    (slow := Path("slow")).touch()
    users, search = server.client.users, {"job": HELD_JOB, "search": SEARCH}
    with sweeping(server, users.add("ada"), search, "--parallel", "1") as sweep:
        wait_until(lambda: "started" in said())
        token = users.renew_token("ada")
        assert (sweep.wait(240), "revoked" in said(), states()) == (2, True, ["running"]), said()
    slow.unlink()
    server.client.wait(server.client.list()[0]["id"])
    users.update("ada", cpus=0)
    with sweeping(server, token, search, "--parallel", "1") as sweep:
        assert (sweep.wait(240), "too large" in said(), states()) == (2, True, ["succeeded", "waiting"]), said()
    users.update("ada", cpus=None)
    with sweeping(server, token, search, "--parallel", "1") as sweep:
        assert (sweep.wait(240), states()) == (0, ["succeeded"] * 2), said()
    assert len(server.client.list()) == 2


def test_a_run_that_does_not_fit_on_the_disk_is_fetched_later_and_not_trained_again(server, monkeypatch):
    def write_on_a_full_disk(pieces, folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv("TROUPER_TOKEN", "token-of-a-test")
    (file := Path("sweep.json")).write_text(json.dumps({"job": JOB, "seeds": [1]}))
    where = command.Where(server=server.address)
    with monkeypatch.context() as patch:
        patch.setattr(downloads, "_write", write_on_a_full_disk)
        with pytest.raises(trouper.RunError, match="No space left on device; make room"):
            command.sweep(file, Path("out"), (), where)
    command.sweep(file, Path("out"), (), where)
    assert (states(), len(server.client.list())) == (["succeeded"], 1)
