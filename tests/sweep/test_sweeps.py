"""`trouper sweep`, with real runs."""

import json
import signal
import subprocess
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest
from rig import TROUPER, command, environment, rows, small_job, summary, toy, train, wait_until, write_job
from servers import HELD_JOB, Server

from trouper.report.page import write_report

JOB = small_job("CartPole-v1", tracking={"tensorboard": False})
RATES = {"algorithm.lr": {"low": 1e-4, "high": 1e-2, "log": True}}
POPULATION = {"job": JOB, "population": {"space": RATES, "size": 2, "every_steps": 128}}


def sweep(definition, *flags, out="out", status=0):
    done = command("sweep", write_job(definition, "sweep.json"), "--out", out, "--json", *flags)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout) if done.stdout else done.stderr


def trials(out="out"):
    path = Path(out, "sweep.json")
    return json.loads(path.read_text())["trials"] if path.exists() else []


def test_each_run_has_the_weights_of_its_job_alone_and_a_failed_one_ends_nothing():
    envs = [toy("Missing"), "CartPole-v1"]
    working, broken = sweep({"job": JOB, "seeds": [1, 2], "grid": {"env": envs, "steps": [256]}})
    assert [run["state"] for run in broken["runs"]] == ["failed"] * 2
    assert "Missing" in broken["runs"][0]["reason"]
    alone = [train(JOB, str(seed), seed=seed) for seed in (1, 2)]
    assert [summary(run["path"])["weights_sha256"] for run in working["runs"]] == [r.weights_sha256 for r in alone]
    assert working["score"] == pytest.approx((alone[0].mean_return + alone[1].mean_return) / 2)
    mended = {"job": dict(reversed(JOB.items())), "seeds": [2, 1], "grid": {"steps": [256], "env": envs[1:]}}
    assert sweep(mended) == [working, broken]
    assert "no longer hold" in sweep(mended | {"seeds": [1]}, status=2)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.long_after_the_first
def test_an_interrupted_sweep_goes_on_to_the_same_weights(how):
    Path("slow").touch()
    job = HELD_JOB | {"steps": 768}
    words = [*TROUPER, "sweep", write_job(definition := {"job": job}, "sweep.json"), "--out", "out"]
    with subprocess.Popen(words, env=environment()) as first:
        wait_until(lambda: list(Path("out").glob("*/checkpoints/step-*")))
        assert "another process is sweeping" in sweep(definition, status=2)
        (worker,) = psutil.Process(first.pid).children()
        first.send_signal(how)
    Path("slow").unlink()
    ((run,),) = (group["runs"] for group in sweep(definition))
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE
    assert run["weights_sha256"] == train(job).weights_sha256
    assert "had another job" in sweep({"job": job | {"seed": 3}}, status=2)


@pytest.mark.long
def test_a_run_whose_process_dies_goes_on_and_a_grid_may_grow():
    job = small_job(toy("Faulty", fault="exit", heals=True, at=100), 1, 1, checkpoint={"every_steps": 64})
    sweep({"job": job, "grid": {"steps": [64]}})
    before = summary(Path("out", trials()[0]["name"]))
    sweep({"job": job, "grid": {"steps": [64, 128]}})
    assert Path("broken").exists()
    assert summary(Path("out", trials()[0]["name"])) == before
    assert [(trial["state"], trial["env_steps"]) for trial in trials()] == [("succeeded", 64), ("succeeded", 128)]


def assert_lineage_repeats(out):
    """The laggard's last run is its leader's first, and then the rest with its own rate."""
    found = {trial["name"]: trial for trial in trials(out)}
    (laggard,) = (t for t in found.values() if t["parent"] and t["member"] != found[t["parent"]]["member"])
    leader = found[laggard["parent"]]
    assert leader["score"] == max(trial["score"] for trial in found.values() if not trial["generation"])
    assert laggard["settings"] != leader["settings"]
    train(JOB, "first", **leader["settings"], **leader["keys"])
    again = train(JOB, "second", **laggard["settings"], **laggard["keys"], continue_from="first")
    assert again.weights_sha256 == laggard["weights_sha256"]
    rates = [row["lr"] for row in rows(Path(out, laggard["name"]))]
    assert (rates[0], rates[-1]) == pytest.approx([t["settings"]["algorithm.lr"] for t in (leader, laggard)])


def test_a_laggard_goes_on_from_the_leader_and_the_report_shows_it():
    assert len(sweep(POPULATION)) == 2
    assert_lineage_repeats("out")
    assert write_report(["out"], Path("report.html")) == 2
    assert "The lineage of out" in Path("report.html").read_text()


@pytest.mark.long
def test_a_population_trains_on_the_job_service():
    with Server() as server:
        sweep(POPULATION, "--server", server.address)
        assert [job["state"] for job in server.client.list()] == ["SUCCEEDED"] * 4
    assert_lineage_repeats("out")


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.long
def test_a_search_prunes_a_hopeless_run(remote):
    job = small_job(toy("Held"), length=4, steps=25_600, algorithm={"epochs": 1, "minibatches": 1})
    definition = {"job": job, "metric": "lr", "search": {"space": RATES, "trials": 6}}
    with Server() as server:
        best, *_ = sweep(definition, "--parallel", "1", *["--server", server.address] * remote)
    pruned = [trial for trial in trials() if trial["state"] == "pruned"]
    assert pruned
    assert all(trial["env_steps"] < 25_600 and trial["score"] < best["score"] for trial in pruned)


@pytest.mark.parametrize("remote", [False, True])
def test_a_sweep_shows_each_warning_once_and_which_runs_are_exact(remote):
    job = small_job("CartPole-v1", tracking={"info": ["absent"]}, rollout={"lag": 1})
    file = write_job({"job": job, "grid": {"rollout.order": ["fixed", "arrival"]}}, "sweep.json")
    with Server() if remote else nullcontext() as server:
        done = command("sweep", file, "--out", "out", *(["--server", server.address] if remote else []))
    assert done.stderr.count("the env's info never held a number under: absent") == 1, done.stderr
    lines = sorted(line.split()[-2:] for line in done.stdout.splitlines()[1:3])
    assert lines == [["no", 'rollout.order="arrival"'], ["yes", 'rollout.order="fixed"']]
