"""A run tells its scheduler beforehand when a resume would not be exact, and only then."""

import itertools
from functools import partial
from pathlib import Path

import pytest
from rig import small_job, toy

import trouper
from trouper.algorithms import PpoConfig
from trouper.algorithms.ppo import Ppo
from trouper.api.training import Launch, train_draft
from trouper.envs.state import keeper
from trouper.spec.draft import Draft
from trouper.training import scaling
from trouper.training.allowance import Allowance

user = partial(toy, module="user_envs")


@pytest.fixture(autouse=True)
def saving_and_asking_often(monkeypatch):
    monkeypatch.setattr(keeper, "PAUSE_FACTOR", 0)
    monkeypatch.setattr(keeper, "REPLAY_SECONDS", 0)
    monkeypatch.setattr(scaling, "_SECONDS_BETWEEN_QUESTIONS", 0)


class Counting:
    def __init__(self):
        self.rounds = itertools.count()

    def on_round(self, run):
        run.log("counted", next(self.rounds))


class Calling(Counting):
    def on_round(self, run):
        run.call_envs("set_wrapper_attr", "after", next(self.rounds))


class CountingPpo(Ppo):
    def __init__(self, model, config: PpoConfig):
        super().__init__(model, config)
        self.rounds = itertools.count()

    def update(self, rollout):
        return super().update(rollout) | {"counted": next(self.rounds)}


def wrapped(wrapper):
    return {"env": user("wrapped", wrappers=[wrapper])}


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        (wrapped("Iterating"), "counter (a count)"),
        ({"env": wrapped("Iterating")["env"] | {"isolated": True}}, "counter (a count)"),
        (wrapped("LateChange") | {"callbacks": [Calling]}, "Calling.rounds (a count)"),
        ({"algorithm": {"name": CountingPpo}}, "rounds"),
        (wrapped("IteratingEachEpisode"), ""),
        (wrapped("SavingItself"), ""),
        ({"callbacks": [Counting]}, ""),
    ],
)
def test_what_a_run_reports_agrees_with_its_resume(keys, named):
    job, allowance = small_job("CartPole-v1", steps=400, stop={"at_step": 300}) | keys, Allowance()
    train_draft(Draft.of(job), Path("run"), Launch(progress=False, allowance=allowance))
    reported = allowance.footprint.inexact
    resumed = trouper.resume("run", overrides={"stop.at_step": None}, progress=False)
    assert (named in reported, bool(reported), resumed.exact) == (True, bool(named), not named), reported
