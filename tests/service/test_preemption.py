"""Real jobs that give way to one another."""

from pathlib import Path

import pytest
from giving_way import give_way_twice
from rig import rows, small_job, timeless_rows, toy, train, wait_until
from servers import HELD_JOB, Server

import trouper

# It has three actors, and crawls while the file `slow` exists.
WIDE_JOB = {**HELD_JOB, "rollout": {**HELD_JOB["rollout"], "shards": 3}, "resources": {"actors": 3}}
URGENT_JOB = small_job(toy("Wanderer"), steps=10**9, resources={"actors": 1})


@pytest.fixture
def slow():
    (file := Path("slow")).touch()
    return file


@pytest.mark.long
@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_a_job_shrinks_is_suspended_and_grows_for_urgent_ones_and_ends_as_if_undisturbed(store, slow, request):
    flags = ["--redis", request.getfixturevalue("redis_server").url] if store == "redis" else []
    job = {**WIDE_JOB, "steps": 20_000}
    with Server("--cpus", "4", "--retries", "0", *flags) as server:
        give_way_twice(server.client, job_id := server.client.submit(job), 4, URGENT_JOB)

        def moves():
            events = rows(next(Path("data/work").glob(f"*/{job_id}-2/run")), "events")
            return [len(event["shards"]) for event in events if event["event"] == "moved"]

        wait_until(lambda: moves() == [2, 1, 1])  # two shards as it shrinks, and one to each new actor as it grows
        shown = server.command("jobs", "get", job_id).stdout
        assert "shrunk to 2 of its 4 CPUs, for job" in shown
        assert "cpus:           4, of the 4 that it can use" in shown
        slow.unlink()
        done = server.client.wait(job_id)
        assert (done["state"], done["attempts"], done["summary"]["exact"]) == ("SUCCEEDED", 2, True), done
        assert any("up to 3 actors" in line for line in server.client.logs(job_id))
        assert done["summary"]["weights_sha256"] == train(job, "calm", **{"resources.actors": 0}).weights_sha256
        assert timeless_rows(server.client.download(job_id, "run")) == timeless_rows("calm")


@pytest.mark.long
def test_a_job_whose_env_cannot_be_rebuilt_gives_way_after_one_of_a_higher_priority():
    endless = {"steps": 10**9, "resources": {"actors": 0}}
    with Server("--cpus", "2") as server:
        fragile = server.client.submit(small_job(toy("Wanderer", source="numpy"), **endless), priority=-5)
        sound = server.client.submit(small_job(toy("Wanderer"), **endless))
        assert "numpy's global generator" in server.until(fragile, lambda job: job["inexact_resume"])["inexact_resume"]
        assert server.until(sound, lambda job: job["progress"])["inexact_resume"] == ""
        server.client.submit(small_job(toy("Wanderer"), **endless), priority=1)
        server.until(sound, lambda job: job["state"] == "QUEUED" and "it needs" in job["reason"])
        assert server.client.get(fragile)["suspensions"] == 0


@pytest.mark.long
def test_a_job_that_uses_up_its_time_is_saved_and_goes_on_once_the_quota_allows(slow, undisturbed):
    with Server(TROUPER_TOKEN="token-of-a-test") as server:
        with trouper.Client(server.address, token=server.client.users.add("ada")) as ada:
            server.in_mid_job(job_id := ada.submit(HELD_JOB))
            server.client.users.update("ada", job_seconds=1)
            job = ada.wait(job_id)
            assert (job["state"], "has run for the 1s" in job["reason"]) == ("FAILED", True), job
            with pytest.raises(trouper.JobError, match="trouper users update"):
                ada.resume(job_id)
            server.client.users.update("ada", job_seconds=None)
            slow.unlink()
            ada.resume(job_id)
            assert ada.wait(job_id)["summary"]["weights_sha256"] == undisturbed[0]
        (use,) = (user["use"] for user in server.client.users.list() if user["name"] == "ada")
        files = [path for path in server.client.download(job_id, "run").rglob("*") if path.is_file()]
        assert use["storage_bytes"] == sum(path.stat().st_size for path in files)


HOG = """
import os, toy_envs

class Hog(toy_envs.Counter):
    hoard = []

    def step(self, action):
        if os.path.exists("hungry") and len(self.hoard) < 20:
            self.hoard.append(os.urandom(2**26))
        return super().step(action)
"""


def test_a_runner_that_takes_too_much_memory_fails_its_job_and_is_the_kernels_first_choice():
    Path("hog.py").write_text(HOG)
    with Server("--allow-module", "hog", "--runner-memory", "800MB", "--keep-finished", "8s") as server:
        with pytest.raises(trouper.JobError, match="--runner-memory"):
            server.client.submit({"env": "Pendulum-v1", "algorithm": "sac", "replay": {"capacity": 10**8 // 2}})
        job = small_job({"factory": "hog:Hog"}, steps=10**9, checkpoint={"every_steps": 64})
        pids = server.in_mid_job(job_id := server.client.submit(job))["runner"]["pid"], server.process.pid
        runners_score, servers_score = (int(Path(f"/proc/{pid}/oom_score_adj").read_text()) for pid in pids)
        assert runners_score == 1000 >= servers_score
        Path("hungry").touch()
        done = server.client.wait(job_id, timeout=120)
        assert (done["state"], done["attempts"]) == ("FAILED", 1), done
        assert "the limit is 762.9 MiB" in done["reason"]
        wait_until(lambda: not (server.client.list() or Path("data/runs", done["id"]).exists()))
        assert server.client.users.log(limit=1)[0]["user"] == "(server)"
