"""The curriculum and the stop on a plateau."""

from itertools import groupby

import gymnasium as gym
import numpy as np
import pytest
from rig import ROOT, small_job, train

import trouper
from trouper.callbacks import Curriculum, StopOnPlateau


class Graded(gym.Env):
    """An episode takes 4 steps, and returns the score of the level that it began at."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    level = 7.0

    def set_level(self, level):
        self.level = level

    def reset(self, *, seed=None, options=None):
        self.age, self.pay = 0, self.level
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.age += 1
        return np.zeros(1, np.float32), self.pay / 4, self.age == 4, False, {"is_success": self.pay > 0.5}


def run(callback, **keys):
    return trouper.train(small_job(Graded, **{"steps": 1280, **keys}), "run", callbacks=[callback], progress=False)


def levels(result):
    return [(level, len(list(same))) for level, same in groupby(row["curriculum/level"] for row in result.metrics())]


@pytest.mark.parametrize(("lag", "metric"), [(0, "episode_return"), (3, "episode_return"), (1, "success_rate")])
def test_a_level_is_judged_on_its_own_episodes_alone(lag, metric):
    """Each round ends 8 episodes. The first round at a level is skipped, and two more make the 16."""
    result = run(Curriculum([1.0, 1.0, 0.0, 1.0], 0.4, metric=metric, episodes=16), rollout={"lag": lag})
    assert levels(result) == [(0, 2), (1, 3 + lag), (2, 35 - lag)]


def test_it_takes_a_score_for_each_level_and_can_stop_at_the_end():
    result = run(Curriculum([1.0, 2.0], [1, 2], episodes=8, stop=True))
    assert (result.reason, levels(result)) == ("curriculum", [(0, 1), (1, 3)])


def test_it_can_follow_the_evaluations():
    result = run(Curriculum([1.0, 2.0, 3.0], [5, 8], metric="eval_return"), evaluation={"every_steps": 320})
    assert levels(result) == [(0, 9), (1, 31)]


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda: Curriculum([1.0], 1, metric="sucess_rate", episodes=1), "did you mean success_rate"),
        (lambda: Curriculum([1.0], 1, metric="eval_return"), "needs the job's `evaluation`"),
        (lambda: Curriculum([1, 2, 3], [1]), "3 levels and 1 scores"),
        (lambda: Curriculum([], 1), "at least 1"),
        (lambda: StopOnPlateau(64, metric="entrpy"), "did you mean entropy"),
        (lambda: StopOnPlateau(0), "greater than or equal to 1"),
    ],
)
def test_settings_that_could_never_work_are_refused(callback, message):
    with pytest.raises((trouper.JobError, trouper.RunError), match=message):
        run(callback)


def test_a_plateau_stops_the_run_once_its_patience_is_over():
    result = run(StopOnPlateau(200), evaluation={"every_steps": 64, "episodes": 1})
    assert (result.reason, result.env_steps) == ("plateau", 64 + 256)
    trouper.resume("run", callbacks=[StopOnPlateau("0.5k")], progress=False)
    assert trouper.resume("run", callbacks=[StopOnPlateau(500)], progress=False).env_steps == 64 + 512


@pytest.mark.parametrize(
    ("keys", "rounds"),
    [({}, 7), ({"min_delta": 2.5}, 3), ({"goal": "min"}, 3), ({"warmup_steps": 320}, 12)],
)
def test_it_counts_from_the_last_improvement(keys, rounds):
    callbacks = [lambda run: run.log("x", min(run.rounds, 5) + (run.rounds == 2)), StopOnPlateau(64, "x", **keys)]
    result = trouper.train(small_job(Graded, steps=1280), "run", callbacks=callbacks, progress=False)
    assert (result.reason, result.env_steps) == ("plateau", 32 * rounds)


@pytest.mark.long
def test_the_example_is_learned_with_its_curriculum():
    assert train(ROOT / "examples/callbacks/job.yaml", steps="100k", **{"resources.actors": 0}).eval_return > 0.9


def test_a_curriculum_starts_anew_in_each_run_and_keeps_the_levels_that_it_has_reached():
    curriculum, job = Curriculum([1.0, 0.0, 3.0], 0.4, episodes=8), small_job(Graded, steps=320)
    first, second = (trouper.train(job, out, callbacks=[curriculum], progress=False) for out in "ab")
    assert levels(first) == levels(second) == [(0, 1), (1, 9)]
    more = {"overrides": {"steps": 640}, "progress": False}
    assert trouper.resume("a", callbacks=[Curriculum([1.0, 0.0, 4.0], 0.4, episodes=8)], **more).exact
    with pytest.raises(trouper.RunError, match=r"has reached levels\[1]"):
        trouper.resume("b", callbacks=[Curriculum([1.0], 0.4, episodes=8)], **more)
