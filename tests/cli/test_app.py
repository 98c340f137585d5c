import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from rig import HELPERS, TROUPER, command, environment, small_job, summary, toy, write_job


def imported_by(*words):
    done = command(*words, env=environment(PYTHONPROFILEIMPORTTIME="1"))
    assert done.returncode == 0, done.stderr[-2000:]
    return {line.split("|")[-1].strip() for line in done.stderr.splitlines() if line.startswith("import time")}


def test_each_command_imports_only_what_it_needs():
    assert not imported_by("--help") & {"numpy", "pydantic", "torch", "ray"}
    assert not imported_by("check", "ppo-cartpole") & {"torch", "ray"}
    in_one_process = imported_by("train", write_job(small_job("CartPole-v1")), "--out", "run")
    assert in_one_process & {"torch", "ray", "torch._dynamo"} == {"torch"}
    assert not imported_by("eval", "run") & {"torch", "ray"}


def test_recipes_are_listed_with_descriptions():
    lines = command("recipes").stdout.splitlines()
    assert {line.split()[0] for line in lines} >= {"ppo-cartpole", "impala-cartpole", "ppo-pendulum"}
    assert all(len(line.split()) > 3 for line in lines)


def test_check_prints_the_resolved_job_and_drops_spare_actors():
    done = command("check", "env=Pendulum-v1", "algorithm.lr=1e-3", "rollout.shards=2", "resources.actors=5")
    job = yaml.safe_load(done.stdout)
    assert (job["algorithm"]["lr"], job["algorithm"]["entropy_weight"], job["resources"]["actors"]) == (1e-3, 0, 2)
    assert "raise rollout.shards" in done.stderr


def test_the_number_of_actors_follows_the_cpus_on_offer(program):
    cpu = str(min(os.sched_getaffinity(0)))
    done = subprocess.run([program("taskset"), "-c", cpu, *TROUPER, "check", "ppo-cartpole"], capture_output=True)
    assert yaml.safe_load(done.stdout)["resources"]["actors"] == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train"], "name a job file"),
        (["train", "ppo-cartpol"], "did you mean ppo-cartpole?"),
        (["train", "ppo-cartpole", "steps", "5"], "KEY=VALUE"),
        (["train", "ppo-cartpole", "--steps", "5"], "no such option: --steps"),
        (["train", "env=CartPole-v9"], "argument env=CartPole-v9: no Gymnasium env"),
        (["train", "ppo-cartpole", "--ray", "127.0.0.1"], "HOST:PORT"),
        (["check", "env={factory: 'toy_envs:Faulty', kwargs: {fault: raise}}"], "toy_envs.py:"),
        (["resume", "."], "not a run folder"),
    ],
)
def test_a_bad_call_exits_2_without_a_traceback_or_a_folder(words, message, tmp_path):
    done = command(*words)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert {path.name for path in tmp_path.iterdir()} <= {"broken"}  # which the faulty env writes


def test_a_failed_run_exits_1():
    done = command("train", write_job(small_job(toy("Faulty", fault="reward"))))
    assert done.returncode == 1
    assert "step 40: env 0: reward is non-finite" in done.stderr


def test_a_module_beside_the_job_is_found_again_from_anywhere_and_its_prints_stay_out_of_results(tmp_path):
    Path("project").mkdir()
    Path("project/my_envs.py").write_text(
        (HELPERS / "toy_envs.py").read_text() + "\nprint('hello')\nos.write(1, b'from C')\n"
    )
    write_job(small_job("my_envs:ToyCounter-v0"), "project/job.json")
    trained = command("train", "project/job.json", env=os.environ)
    (run,) = (tmp_path / "runs").iterdir()
    assert summary(run)["weights_sha256"] in trained.stdout
    for phrase in ("return 3", "steps/s", "left", "bottleneck:"):
        assert phrase in trained.stderr
    assert "\x1b" not in trained.stderr
    scored = command("eval", run, "--episodes", "7", "--json", env=os.environ, cwd="/")
    assert json.loads(scored.stdout).items() >= {"episodes": 7, "mean_return": 3, "mean_length": 3}.items()


def test_a_terminal_gets_a_live_display_in_which_names_stay_text():
    ours, theirs = pty.openpty()
    words = ["train", write_job(small_job("CartPole-v1")), "--out", "[red]run"]
    shown = b""
    with subprocess.Popen([*TROUPER, *words], stderr=theirs, env=environment(TERM="xterm", COLUMNS="300")) as process:
        os.close(theirs)
        try:
            while chunk := os.read(ours, 4096):
                shown += chunk
        except OSError:  # how Linux ends a terminal
            pass
    os.close(ours)
    assert process.returncode == 0
    assert [part for part in (b"\x1b[", b"steps/s", b"bottleneck", b"[red]run") if part not in shown] == []


def test_the_package_exports_only_its_interface():
    listing = "import sys, trouper; print(*dir(trouper), 'torch' in sys.modules, hasattr(trouper, 'Runner'))"
    done = subprocess.run([sys.executable, "-c", listing], capture_output=True, text=True)
    assert done.stdout.split() == [
        *("Client", "Collector", "Job", "JobError", "JointTransitions", "Metrics", "Minibatch", "Policy"),
        *("Result", "Rollout", "RolloutBuffer", "RunError", "Score", "Symmetry", "Transitions", "compiled", "evaluate"),
        *("export", "load_policy", "mean_metrics", "mean_over_learners", "resume", "scheduled", "train"),
        *("False", "False"),
    ]
