"""A callback's calls reach every env at a fixed round, and survive whatever a run survives."""

from functools import partial
from pathlib import Path

import level_envs
import numpy as np
import pytest
from level_envs import Raiser, SavedRaiser, kill
from rig import KUHN, replay_job, rows, small_job, timeless_rows, toy

import trouper
from trouper.envs import action_log
from trouper.envs.state import keeper
from trouper.training import call_log

level = partial(toy, module="level_envs")
ROUND = 32
ENVS = {
    "single": level("Walk"),
    "wrapped": level("Walk") | {"wrappers": [{"TimeLimit": {"max_episode_steps": 5}}]},
    "isolated": level("Walk") | {"isolated": True},
    "vector": level("vector") | {"batched": True},
    "async vector": level("vector", kind="AsyncVectorEnv") | {"batched": True},
    "parallel": level("Pair"),
    "turns": level("turns"),
    "tensor": level("Batch") | {"batched": True},
    "tensor with agents": level("Teams") | {"batched": True},
    "tensor with state": level("SavedBatch") | {"batched": True},
}


def train(job, out, callbacks, **overrides):
    return trouper.train(job, out, callbacks=callbacks, overrides=overrides, progress=False)


def resume(run, callbacks, **overrides):
    return trouper.resume(run, callbacks=callbacks, overrides=overrides, progress=False)


def in_pieces(job, make, rounds):
    """Resumes after each of these numbers of rounds, with new callbacks each time."""
    train(job, "pieces", make(), **{"stop.at_step": rounds[0] * ROUND})
    for count in (*rounds[1:], None):
        result = resume("pieces", make(), **{"stop.at_step": count and count * ROUND})
    return result


@pytest.mark.parametrize("lag", [0, 2])
def test_a_call_comes_before_the_first_round_that_the_current_weights_collect(lag):
    job = small_job(level("Walk"), rollout={"lag": lag}, tracking={"info": ["level"]})
    result = train(job, "run", [lambda run: run.call_envs("bump", 5) if run.rounds == 2 else None])
    assert [row["info/level"] for row in result.metrics()] == [0] * (2 + lag) + [5] * (6 - lag)


@pytest.mark.parametrize("kind", ENVS)
def test_each_kind_of_env_gets_the_calls_and_resumes_exactly(kind, monkeypatch):
    monkeypatch.setattr(keeper, "PAUSE_FACTOR", 0)  # so that states are saved between the calls
    job = small_job(ENVS[kind], rollout={"lag": 1}, steps=12 * ROUND)
    whole, pieces = train(job, "whole", [Raiser()]), in_pieces(job, lambda: [Raiser()], [3, 8])
    assert whole.mean_return > 0  # which it is only at a level above 0
    assert (pieces.weights_sha256, pieces.inexact_reasons) == (whole.weights_sha256, [])
    assert timeless_rows("pieces") == timeless_rows("whole")


def test_a_vector_env_that_is_rebuilt_from_a_saved_state_keeps_its_level(monkeypatch):
    monkeypatch.setattr(action_log, "MOST_STEPS", 20)
    job = small_job(ENVS["vector"], steps=12 * ROUND)
    whole, pieces = train(job, "whole", [SavedRaiser()]), in_pieces(job, lambda: [SavedRaiser()], [4, 7, 10])
    assert (pieces.weights_sha256, pieces.inexact_reasons) == (whole.weights_sha256, [])


@pytest.mark.parametrize(
    ("env", "name", "value"),
    [({"id": "CartPole-v1", "native": False}, "length", 2.0), ({"id": "Hopper-v5"}, "_max_episode_steps", 6)],
)
def test_an_attribute_of_a_stock_env_can_be_set_and_stays_so_after_a_resume(env, name, value):
    def change(run):
        if run.rounds == 2:
            run.call_envs("set_wrapper_attr", name, value)

    job = small_job(env, steps=10 * ROUND)
    whole, pieces = train(job, "whole", [change]), in_pieces(job, lambda: [change], [3, 8])
    assert (pieces.weights_sha256, pieces.exact) == (whole.weights_sha256, True)
    assert whole.weights_sha256 != train(job, "plain", []).weights_sha256


def test_an_env_that_raises_is_rebuilt_with_its_calls():
    job = replay_job("dqn", level("Walk"), steps=12 * ROUND)
    faulty = train(job, "faulty", [Raiser(), lambda run: Path("fail").touch() if run.rounds in (4, 9) else None])
    assert (faulty.weights_sha256, faulty.restarts) == (train(job, "whole", [Raiser()]).weights_sha256, 2)


def test_a_curriculum_gives_the_same_weights_on_two_actors_and_after_lost_processes():
    job = small_job(level("Walk"), rollout={"lag": 2}, steps=30 * ROUND, checkpoint={"every_steps": 5 * ROUND})
    whole = train(job, "whole", [Raiser()])
    killers = [partial(kill, role="actor", rounds=(3, 13)), partial(kill, role="learner", rounds=(22,))]
    on_ray = train(job, "ray", [Raiser(), *killers], **{"resources.actors": 2})
    assert (on_ray.weights_sha256, on_ray.inexact_reasons) == (whole.weights_sha256, [])
    assert on_ray.restarts == 3
    assert timeless_rows("ray") == timeless_rows("whole")


def test_in_arrival_order_every_env_gets_each_call_once():
    job = small_job(level("Walk"), rollout={"order": "arrival", "lag": 2}, tracking={"info": ["level"]}, steps=640)
    result = train(job, "run", [lambda run: run.call_envs("bump") if run.rounds <= 3 else None])
    assert result.metrics()[-1]["info/level"] == 3


def test_a_long_log_forgets_its_oldest_calls_and_the_envs_saved_state_stands_in(monkeypatch):
    monkeypatch.setattr(keeper, "PAUSE_FACTOR", 0)
    monkeypatch.setattr(call_log, "MOST_BYTES", 100_000)

    def pay(run):
        run.call_envs("pay_once", np.full(1000, run.rounds / 1000))

    job = small_job(level("Walk"), steps=40 * ROUND)
    whole, pieces = train(job, "whole", [pay]), in_pieces(job, lambda: [pay], [35])
    assert (pieces.weights_sha256, pieces.exact) == (whole.weights_sha256, True)
    sizes = [path.stat().st_size for path in Path("whole/checkpoints").glob("step-*/state.safetensors")]
    assert max(sizes) < 40 * 8000


@pytest.mark.parametrize(
    ("env", "call", "message"),
    [
        (level("Walk"), ("bumb",), "no method 'bumb'; did you mean bump"),
        (level("Walk"), ("bump", 1, 2), r"bump\(by=1\) can't take those arguments"),
        (level("Walk"), ("level", 1), "no method; to set it, use .*set_wrapper_attr"),
        (level("Walk"), ("reset",), "only Trouper may call"),
        (level("Walk"), ("__init__",), "public method"),
        (level("Walk"), ("bump", iter(())), "can't be saved for a resume"),
        ("CartPole-v1", ("set_wrapper_attr", "length", 1), "env.native: false"),
        (KUHN, ("bump",), "no env that has methods"),
    ],
)
def test_a_call_that_no_env_can_take_fails_after_a_checkpoint_that_does_not_hold_it(env, call, message):
    with pytest.raises(trouper.RunError, match=message):
        train(small_job(env), "run", [lambda run: run.call_envs(*call) if run.rounds == 2 else None])
    assert [row["env_steps"] for row in rows("run", "events") if row["event"] == "checkpoint"]
    assert resume("run", []).status == "succeeded"


def test_a_resume_without_a_callback_that_has_called_or_with_a_new_one_is_marked():
    job = small_job(level("Walk"), stop={"at_step": 4 * ROUND})
    for out, before, after, reason in [("gone", [Raiser()], [], "is gone"), ("new", [], [Raiser()], "at step 0")]:
        train(job, out, before)
        assert reason in resume(out, after, stop={}).inexact_reasons[0]
    train(job, "watched", [level_envs.Raiser])
    assert resume("watched", [lambda run: run.log("x", 1)], stop={}).exact  # The job still names the first.
