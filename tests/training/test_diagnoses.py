"""Each diagnosis comes on a run that is broken on purpose, and none on a healthy one."""

import json
import re
from functools import partial
from pathlib import Path

import pytest
from rig import KUHN, command, rows, small_job, summary, toy, train

import trouper
from trouper.report.page import write_report


def job(env="CartPole-v1", **keys):
    return {"env": env, "steps": 24_000, "seed": 1, "resources": {"actors": 0}, **keys}


def kinds(run="run"):
    return [event["kind"] for event in rows(run, "events") if event["event"] == "diagnosis"]


quiz = partial(toy, module="easy_envs")
KEEN = {"entropy_weight": 0, "lr": 3e-3}
SHORT_MOUNTAIN = {"id": "MountainCar-v0", "kwargs": {"max_episode_steps": 20}}
HEAVY_POLE = {"every_steps": 8000, "episodes": 5, "env": {"kwargs": {"max_episode_steps": 5}}}
BROKEN = {
    "entropy": (job(SHORT_MOUNTAIN, algorithm={"lr": 0.3, "clip": 100}), "entropy collapsed.*algorithm.entropy_weight"),
    "critic": (job(algorithm={"value_weight": 0}), "the critic explains nothing.*algorithm.value_weight"),
    "kl": (job(algorithm={"lr": 0.1}), "KL too large.*algorithm.lr"),
    "reward": (job(SHORT_MOUNTAIN, steps=10_000), "no reward seen.* -20.0.*exploration.rnd"),
    "evaluation": (job(steps=40_000, evaluation=HEAVY_POLE), "evaluation far below training.*evaluation.env"),
}


@pytest.mark.parametrize("kind", BROKEN)
def test_a_broken_run_says_what_is_wrong_and_which_key_to_change(kind, caplog):
    broken, line = BROKEN[kind]
    result = train(broken)
    assert kinds().count(kind) == 1
    assert any(re.match(rf"from step [\d,]+( to [\d,]+)?: {line}", own) for own in result.diagnoses)
    assert summary("run")["diagnoses"] == result.diagnoses
    assert len(re.findall(line, caplog.text)) == 1


def test_an_env_whose_episodes_never_end_is_told_of_time_limits():
    (line,) = train(job(quiz("Cues", length=10**9), steps=12_288, rollout={"shards": 1})).diagnoses
    assert re.search("no episode has ended in 1,536 steps.*time limit", line)


def test_a_branch_that_follows_the_advice_is_not_given_it_again():
    train(job(algorithm={"lr": 0.2}, steps=16_000), "parent")
    trouper.resume("parent", overrides={"steps": 24_000, "algorithm.lr": 1e-5}, out="run", progress=False)
    assert "kl" in kinds("parent")
    assert not any("KL" in line for line in summary("run")["diagnoses"])


def test_a_narrow_gaussian_names_its_first_deviation():
    result = train(job("Pendulum-v1", steps=22_000, network={"log_std": -5}, algorithm={"epochs": 1}))
    assert kinds() == ["entropy"]
    assert result.diagnoses[0].endswith("raise network.log_std")


@pytest.mark.parametrize(
    "healthy",
    [
        job(steps=120_000, evaluation={"every_steps": 20_000, "episodes": 5}),
        job(KUHN, steps=13_000, evaluation=False),
        job(KUHN, league={}, steps=30_000, evaluation={"every_steps": 10_000}),
        job(quiz("Corridor"), steps=60_000, algorithm=KEEN),
        job(quiz("Cues", length=20), algorithm=KEEN),
        job(quiz("Cues", length=1000, noise=1), steps=50_000, algorithm=KEEN),
        job(quiz("Cues", length=2, noise=2), algorithm=KEEN),
    ],
    ids=["solved", "zero-sum", "league", "always rewarded", "equal values", "long episodes", "noisy rewards"],
)
def test_a_healthy_run_gets_none(healthy):
    assert train(healthy).diagnoses == []


def test_a_perfect_first_policy_is_not_taken_for_one_that_sees_no_reward():
    short = {"id": "CartPole-v1", "kwargs": {"max_episode_steps": 30}}
    train(job(short, steps=80_000, algorithm={"entropy_weight": 0}), "first")
    result = train(job(short | {"kwargs": {"max_episode_steps": 12}}, steps=14_000, network={"init_from": "first"}))
    assert (result.mean_return, result.diagnoses) == (12, [])


def test_a_resume_gives_the_diagnoses_of_one_run_and_a_branch_has_its_own():
    whole = train(passing := job(algorithm={"lr": {"start": 0.2, "end": 0, "steps": 16_000}}, steps=28_000), "whole")
    assert re.match(r"from step [\d,]+ to [\d,]+: KL too large", whole.diagnoses[0])
    train(passing, **{"stop.at_step": 14_000})
    assert trouper.resume("run", overrides={"stop.at_step": None}, progress=False).diagnoses == whole.diagnoses
    branch = trouper.resume("whole", overrides={"steps": 30_000}, out="branch", progress=False)
    assert not any("KL" in line for line in branch.diagnoses)


def test_the_command_and_the_report_show_them():
    Path("job.json").write_text(json.dumps(BROKEN["critic"][0]))
    done = command("train", "job.json", "--out", "run")
    assert "warning: the critic explains nothing" in done.stderr
    assert re.search(r"^diagnosis from step [\d,]+: the critic explains nothing", done.stdout, re.MULTILINE)
    train(small_job("CartPole-v1"), "fine")
    write_report(["run", "fine"], Path("report.html"))
    assert Path("report.html").read_text().count("the critic explains nothing") == 1
