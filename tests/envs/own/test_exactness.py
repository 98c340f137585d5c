"""`exact` is true only for a run that would repeat."""

import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from rig import command, environment, rows, small_job, summary, toy, train, write_job

import trouper
from trouper.training import provenance

user = partial(toy, module="user_envs")
ENV = """
import gymnasium, numpy as np
from settings import BONUS

class Env(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(2)

    def __init__(self, prices):
        self.price = float(np.loadtxt(prices))

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.price + BONUS, True, False, {}
"""


@pytest.fixture
def project():
    Path("project/data").mkdir(parents=True)
    for name, text in {"market.py": ENV, "settings.py": "BONUS = 10\n", "data/prices.txt": "1"}.items():
        Path("project", name).write_text(text)
    Path("project/data/later.txt").write_text("3")
    job = small_job({"factory": "market:Env", "kwargs": {"prices": "data/prices.txt"}}, steps=32)
    return write_job(job, "project/job.json")


def succeeds(*words, **options):
    done = command(*words, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "env",
    [
        user("Unseeded", length=300),
        user("Unseeded", every=20, own_generator=False),
        user("Unseeded", "SAME_STEP"),
        user("UnseededPair"),
        user("Unseeded") | {"isolated": True},
    ],
)
def test_an_env_that_does_not_repeat_is_never_exact(env):
    (reason,) = train(small_job(env, 1, 1, steps=8)).inexact_reasons
    assert "gave different results for the same seeds and actions" in reason
    assert trouper.resume("run", overrides={"steps": 16}, progress=False).inexact_reasons.count(reason) == 1


@pytest.mark.parametrize("env", [user("SetOrder"), user("SetOrder", "NEXT_STEP"), user("ProcessId")])
def test_an_env_that_differs_between_processes_is_refused(env):
    with pytest.raises(trouper.JobError, match=r"differs between processes.*sorted\(\)"):
        train(small_job(env))
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("file", "text", "reason"),
    [
        ("notes.py", "x = 1", None),
        ("data/later.txt", "4", "the data in data/later.txt has changed"),
        ("settings.py", "BONUS = 200", "the code of settings has changed"),
        ("data/prices.txt", "2", "the data in data/prices.txt has changed"),
    ],
)
def test_a_resume_notices_a_change_of_code_or_data(project, file, text, reason):
    succeeds("train", project, "--out", "run")
    assert summary("run")["mean_return"] == 11
    Path("project", file).write_text(text)
    succeeds("resume", "../run", "steps=64", cwd="project")
    assert summary("run")["inexact_reasons"][:1] == [f"at step 32: {reason}"] * bool(reason)


SCRIPT = """
import sys, gymnasium, trouper.envs.state.keeper
LATE_REWARD, episodes = 2.0, 0

class Env(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        global episodes
        episodes += 1
        return 0, {}

    def step(self, action):
        return 0, LATE_REWARD * (episodes > 600), True, False, {}

job = {"env": {"factory": Env}, "steps": 512, "rollout": {"shards": 1, "envs_per_shard": 1}, "resources": {"actors": 0}}
trouper.envs.state.keeper.PAUSE_FACTOR = 0
trouper.resume("run", overrides={"steps": sys.argv[1]}) if sys.argv[1:] else trouper.train(job, "run")
"""


def test_a_scripts_own_variables_are_saved_and_a_change_in_its_constants_is_noticed():
    def run(text, *words):
        Path("script.py").write_text(text)
        subprocess.run([sys.executable, "script.py", *words], check=True)
        return summary("run")["mean_return"], summary("run")["inexact_reasons"]

    assert run(SCRIPT) == (0, [])
    assert run(SCRIPT + "print('done')", "768") == (2, [])
    assert "the code of __main__:Env has changed" in run(SCRIPT.replace("2.0", "3.0"), "900")[1][0]


def test_a_resume_notices_another_version_of_a_library(monkeypatch):
    train(small_job("CartPole-v1"))
    recorded = json.loads(Path("run/provenance.json").read_text())["versions"]["torch"]
    monkeypatch.setattr(
        provenance, "_version", lambda name, real=provenance._version: real(name.replace("torch", "pip"))
    )
    (reason,) = trouper.resume("run", overrides={"steps": 300}, progress=False).inexact_reasons
    assert f"torch went from version {recorded} to" in reason


def test_a_resume_notices_another_kind_of_cpu():
    train(small_job("CartPole-v1"))
    succeeds("resume", "run", "steps=300", env=environment(ATEN_CPU_CAPABILITY="default"))
    (reason,) = summary("run")["inexact_reasons"]
    assert "the kind of CPU went from" in reason


def test_a_copied_project_uses_its_own_modules_and_data(project):
    succeeds("train", project, "--out", "project/runs/a")
    shutil.copytree("project", "copy")
    Path("project/settings.py").write_text("raise SystemExit('the original')")
    Path("project/data/prices.txt").write_text("5")
    succeeds("resume", "copy/runs/a", "steps=64")
    assert (summary("copy/runs/a")["exact"], rows("copy/runs/a")[-1]["episode_return"]) == (True, 11)
    Path("copy/settings.py").write_text("BONUS = 200")
    assert json.loads(succeeds("eval", "copy/runs/a", "--checkpoint", "32", "--json"))["mean_return"] == 201


def test_a_run_that_is_moved_alone_keeps_its_project(project):
    succeeds("train", project, "--out", "project/runs/a")
    Path("elsewhere/runs").mkdir(parents=True)
    shutil.move("project/runs/a", "elsewhere/runs/a")
    assert json.loads(succeeds("eval", "elsewhere/runs/a", "--json"))["mean_return"] == 11


def test_a_sweep_stops_when_its_env_has_changed_and_goes_on_once_that_is_undone(project):
    succeeds("sweep", write_job({"job": project, "seeds": [1]}, "sweep.json"), "--out", "sweep")
    words = "sweep", write_job({"job": project, "seeds": [1, 2]}, "sweep.json"), "--out", "sweep"
    Path("project/settings.py").write_text("BONUS = 200")
    done = command(*words)
    assert (done.returncode, "the code of settings has changed since the sweep" in done.stderr) == (2, True)
    Path("project/settings.py").write_text("BONUS = 10\n")
    assert [run["score"] for run in json.loads(succeeds(*words, "--json"))[0]["runs"]] == [11, 11]
