"""Whatever dies, an acknowledged job ends with the weights of an undisturbed run."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from rig import command, rows, small_job, summary, toy, wait_until
from servers import HELD_JOB, QUICK_JOB, Server

import trouper
from trouper.v1 import job_service_pb2 as pb


@pytest.fixture
def slow(undisturbed):
    (file := Path("slow")).touch()
    return file


@pytest.fixture
def require_undisturbed(undisturbed):
    def require(server, job_id):
        job = server.client.wait(job_id, timeout=200)
        assert job["state"] == "SUCCEEDED", job
        run = server.client.download(job_id, job_id)
        assert (summary(run)["weights_sha256"], [row["env_steps"] for row in rows(run)]) == undisturbed
        assert summary(run)["exact"]
        assert min(event["env_steps"] for event in rows(run, "events") if event["event"] == "resumed") > 0
        return job

    return require


def ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_job_outlives_its_runner_and_its_server_and_a_watcher_misses_nothing(slow, undisturbed, require_undisturbed):
    with Server("--cpus", "1") as server, ThreadPoolExecutor() as pool:
        job_id, waiting = server.client.submit(HELD_JOB), server.client.submit(QUICK_JOB)
        watched = pool.submit(list, server.client.watch(job_id))
        os.kill(server.in_mid_job(job_id)["runner"]["pid"], signal.SIGKILL)
        orphan = server.in_mid_job(job_id, attempt=2)["runner"]["pid"]
        server.client.pause(waiting)
        server.kill()
        wait_until(lambda: ended(orphan), 30)
        server.start().in_mid_job(job_id, attempt=3)
        assert server.stop() == 0
        slow.unlink()
        job = require_undisturbed(server.start(), job_id)
        assert (job["attempts"], server.client.get(waiting)["state"]) == (4, "PAUSED")
        events = watched.result(60)
        assert [event["row"]["env_steps"] for event in events if "row" in event] == undisturbed[1]
        reasons = " ".join(event["change"]["reason"] for event in events if "change" in event)
        assert ("signal 9; retry 1" in reasons, "server died; retry 2" in reasons) == (True, True)
        wait_until(lambda: os.listdir(f"data/runs/{job_id}") == ["attempt-4"], 30)


def test_replicas_share_a_queue_that_outlives_redis_and_either_of_them(slow, redis_server, require_undisturbed):
    flags = "--redis", redis_server.url, "--lease-seconds", "4", "--cpus", "1"
    with Server(*flags) as first:
        job_id = first.client.submit(HELD_JOB)
        first.in_mid_job(job_id)
        with Server(*flags, data="other") as second:
            health = health_pb2_grpc.HealthStub(second.channel).Check
            serving = lambda: health(health_pb2.HealthCheckRequest()).status == 1  # noqa: E731
            last = second.client.submit(QUICK_JOB)
            redis_server.kill()
            wait_until(lambda: not serving())
            redis_server.start()
            wait_until(serving)
            runner = second.until(job_id, lambda job: job["runner"])["runner"]["pid"]
            owner, survivor = (first, second) if psutil.Process(runner).ppid() == first.process.pid else (second, first)
            owner.kill()
            slow.unlink()
            require_undisturbed(survivor, job_id)
            assert survivor.client.wait(last)["state"] == "SUCCEEDED"


def names_in(folder):
    return {Path(inner, name).relative_to(folder) for inner, _, names in os.walk(folder) for name in names}


def test_a_server_and_runner_that_wake_after_their_lease_change_nothing(slow, redis_server, require_undisturbed):
    flags = "--redis", redis_server.url, "--lease-seconds", "4"
    with Server(*flags) as sleeper:
        job_id = sleeper.client.submit(HELD_JOB)
        stopped = [psutil.Process(sleeper.in_mid_job(job_id)["runner"]["pid"]), sleeper.process]
        with Server(*flags) as other:
            for process in stopped:
                process.suspend()
            slow.unlink()
            job = require_undisturbed(other, job_id)

            def seen():
                files = {path: path.read_bytes() for path in Path(job["run_folder"]).rglob("*") if path.is_file()}
                events = [event for event in other.client.watch(job_id) if "progress" not in event]
                return other.client.get(job_id), events, list(other.client.logs(job_id)), files

            # The files of earlier commits, old checkpoints among them, are removed just after the job has ended.
            committed = names_in(other.client.download(job_id, "committed"))
            wait_until(lambda: names_in(job["run_folder"]) == committed)
            before = seen()
            for process in stopped:
                process.resume()
            wait_until(lambda: "lost its lease" in sleeper.log and ended(stopped[0].pid))
            assert seen() == before


@pytest.mark.long
def test_a_job_that_keeps_losing_its_runner_fails_and_can_be_resumed(slow, require_undisturbed):
    with Server("--retries", "0", "--lease-seconds", "3") as server:
        job_id = server.client.submit(HELD_JOB)
        os.kill(frozen := server.in_mid_job(job_id)["runner"]["pid"], signal.SIGSTOP)
        job = server.client.wait(job_id)
        assert (job["state"], "lease ran out" in job["reason"]) == ("FAILED", True)
        wait_until(lambda: ended(frozen))
        slow.unlink()
        assert server.command("jobs", "resume", job_id).returncode == 0
        require_undisturbed(server, job_id)


@pytest.mark.long
def test_jobs_run_side_by_side_then_by_priority_and_can_be_paused_and_cancelled(slow, require_undisturbed):
    with Server("--cpus", "2", "--max-queued", "2") as server:
        client = server.client
        paused, cancelled = client.submit(HELD_JOB, priority=5), client.submit(HELD_JOB, priority=5)
        server.in_mid_job(paused), server.in_mid_job(cancelled)
        old, urgent = client.submit(HELD_JOB), client.submit(HELD_JOB, priority=5)
        server.until(urgent, lambda job: "needs 1 CPU" in job["reason"] and "0 of 2 free" in job["reason"])
        server.until(old, lambda job: "its turn" in job["reason"])
        with pytest.raises(trouper.JobError, match="limit of 2 jobs"):
            client.submit(HELD_JOB)
        with pytest.raises(trouper.JobError, match="cancel` it first"):
            client.delete(paused)
        assert trouper.load_policy(client.download(paused, "mid-job")).act([0.0]).shape == (1,)

        assert server.command("jobs", "pause", paused).stdout == f"job {paused} is PAUSED\n"
        server.until(urgent, lambda job: job["state"] == "RUNNING")
        assert client.get(old)["state"] == "QUEUED"
        assert [client.cancel(job_id)["state"] for job_id in (old, urgent, cancelled)] == ["CANCELLED"] * 3
        assert summary(client.download(cancelled, "cancelled"))["status"] == "interrupted"
        assert server.command("jobs", "watch", cancelled).returncode == 1
        slow.unlink()
        client.resume(paused)
        require_undisturbed(server, paused)


@pytest.mark.long
def test_a_resumed_job_keeps_to_the_code_that_it_brought(slow, require_undisturbed):
    Path("code/lib").mkdir(parents=True)
    held = f"import toy_envs\n\nclass Held(toy_envs.Held):\n    FILE = {str(slow.absolute())!r}"
    Path("code/lib/brought.py").write_text(held)
    Path("brought.py").write_text("raise ImportError('this one is the server\\'s')")
    with Server("--allow-code") as server:
        overrides = {"env.factory": "brought:Held", "module_paths": ["lib"]}
        server.in_mid_job(job_id := server.client.submit(HELD_JOB, overrides=overrides, code="code"))
        server.client.pause(job_id)
        slow.unlink()
        server.client.resume(job_id)
        require_undisturbed(server, job_id)
    done = command("eval", f"../{job_id}", "--episodes=1", cwd="code")
    assert done.returncode == 0, done.stderr


def test_a_trial_that_hangs_holds_up_no_one_and_ends_with_its_caller_or_its_server():
    Path("hanging.py").write_text("import time\n\ndef make():\n    time.sleep(3600)")
    request = pb.SubmitJobRequest(job="env: {factory: 'hanging:make'}", validate_only=True)
    with Server("--allow-module", "hanging") as server:
        calls = [server.stub.SubmitJob.future(request) for _ in range(2)]
        trials = wait_until(lambda: len(children := server.process.children()) == 2 and children)
        assert server.client.cancel(server.client.submit(QUICK_JOB))["state"] in ("CANCELLED", "SUCCEEDED")
        calls[0].cancel()
        wait_until(lambda: sum(ended(trial.pid) for trial in trials) == 1, 20)
        server.kill()
        wait_until(lambda: all(ended(trial.pid) for trial in trials), 20)


def test_a_pause_saves_in_a_slow_round_and_fails_if_the_runner_dies_unsaved():
    job = small_job(toy("Stalls", at=2000), length=50, steps=4000)
    with Server() as server:
        Path("stall").touch()
        job_id = server.client.submit(job)
        wait_until(Path("stalled").exists)
        assert server.command("jobs", "pause", job_id).returncode == 0
        paused = server.client.get(job_id)
        assert paused["summary"]["env_steps"] == paused["progress"]["env_steps"] >= 1000

        job_id = server.client.submit(job | {"seed": 2})
        runner = server.until(job_id, lambda job: job["progress"])["runner"]["pid"]
        os.kill(runner, signal.SIGSTOP)
        with ThreadPoolExecutor() as pool:
            pausing = pool.submit(server.command, "jobs", "pause", job_id)
            server.until(job_id, lambda job: job["stopping_as"])
            os.kill(runner, signal.SIGKILL)
        assert pausing.result().returncode == 1
        assert "is PAUSED: it was not saved at step" in pausing.result().stderr
