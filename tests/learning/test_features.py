"""Each feature, on a task that can't be solved without it."""

import numpy as np
import pytest
from rig import ROOT, replay_job, rows, small_job, task, train

import trouper
from trouper.api.evaluation import evaluate_run


def score(run="run", episodes=100):
    return evaluate_run(run, [f"evaluation.episodes={episodes}"]).mean_return


@pytest.mark.parametrize(
    ("name", "memory", "mode"), [("ppo", "lstm", None), ("ppo", "gru", "NEXT_STEP"), ("impala", "lstm", "SAME_STEP")]
)
@pytest.mark.long_after_the_first
def test_a_cue_is_remembered_across_rollouts(name, memory, mode):
    algorithm = {"name": name, "minibatches": 1, "lr": 3e-3}
    train(
        small_job(
            task("Cue", mode),
            shards=1,
            envs=32,
            length=4,
            steps=12_000,
            algorithm=algorithm,
            network={"memory": memory},
        )
    )
    assert score() == 1
    policy = trouper.load_policy("run")
    for cue in (1, 0, 0, 1):
        policy.reset()
        for observation in ([2 * cue - 1, 0], *[[0, 0]] * 4):
            policy.act(observation)
        assert policy.probabilities([0, 1]).argmax() == cue == policy.act([0, 1])


@pytest.mark.parametrize(("name", "memory"), [("ppo", "none"), ("impala", "none"), ("ppo", "lstm")])
@pytest.mark.long_after_the_first
def test_an_asymmetric_critic_fits_what_a_plain_one_cannot_and_the_policy_does_without_it(name, memory):
    def fit(run):
        return np.mean([row["explained_variance"] for row in rows(run)[-10:]])

    job = small_job(task("Privileged"), envs=4, length=16, steps=6000, algorithm={"name": name, "lr": 3e-3})
    train(job, network={"critic_only": ["state"], "memory": memory})
    blind = {"gymnasium.wrappers:FilterObservation": {"filter_keys": ["sign"]}}
    train(job, "plain", **{"env.wrappers": [blind], "network.memory": memory})
    assert fit("plain") < 0.1 < 0.9 < fit("run")
    policy = trouper.load_policy("run")
    assert policy.value({"sign": [0.8], "state": {"secret": [3.0]}}) == pytest.approx(4, abs=0.6)
    assert policy.act({"sign": [0.8]}) == 1


@pytest.mark.parametrize(("name", "box"), [("sac", False), ("sac", True), ("td3", True)])
def test_critics_that_learn_from_replay_see_the_privileged_keys_too(name, box):
    keys = {"lr": 3e-3, "updates_per_step": 1}
    train(replay_job(name, task("Privileged", box=box), steps=500, algorithm=keys), **{"network.critic_only": "state"})
    assert rows("run")[-1]["value_loss"] < 0.5  # the secret's variance is 8.3
    assert trouper.load_policy("run").act({"sign": [0.8]}) > 0


@pytest.mark.parametrize(
    ("name", "kwargs", "encoder"),
    [
        ("ppo", {"shape": (40, 36, 3)}, "nature"),
        ("impala", {"shape": (2, 16, 16), "row_axis": 1, "dtype": "float32", "high": 1}, "nature"),
        ("ppo", {"shape": (2, 10, 10, 3), "row_axis": 1}, "resnet"),
        ("dqn", {"shape": (12, 12)}, "nature"),
        ("sac", {"shape": (8, 8, 2), "dtype": "float64", "high": 9}, "nature"),
    ],
)
@pytest.mark.long_after_the_first
def test_pictures_are_learned_through_a_cnn(name, kwargs, encoder):
    env = task("Spot", **kwargs)
    job = (
        replay_job(name, env, steps=500)
        if name in ("dqn", "sac")
        else small_job(env, envs=4, steps=1000, algorithm=name)
    )
    train(job, **{"network.encoder": encoder})
    assert score(episodes=20) == 1


@pytest.mark.parametrize("name", ["ppo", "dqn"])
@pytest.mark.long_after_the_first
def test_a_faint_spot_is_only_learned_from_standardised_pixels(name):
    env = task("Spot", wall=200)
    job = replay_job(name, env, steps=300) if name == "dqn" else small_job(env, envs=4, steps=400)
    train(job, **{"normalize.pixels": True})
    train(job, "plain")
    assert score("plain", 20) < 0.8 < score("run", 20)


def test_mixed_actions_each_find_their_best():
    train(small_job(task("Console"), envs=4, length=32, steps=6000, algorithm={"lr": 3e-3, "gamma": 0}))
    action = trouper.load_policy("run").act({"level": [0, 0], "cell": 0}, mask=[1] * 13)
    assert (action["gears"].tolist(), action["rest"][0].tolist(), action["rest"][1]) == ([0, 6], [1, 1], 7)
    assert action["aim"][1] > 15


def test_masked_ppo_never_takes_an_illegal_action_on_taxi():
    job = small_job(
        {"id": "Taxi", "wrappers": ["task_envs:LegalOnly"]}, envs=8, length=64, steps=10_000, evaluation=True
    )
    assert train(job).episodes > 30


@pytest.mark.parametrize(("example", "target"), [("encoder", 200), ("algorithm", 200), ("wrappers", 150)])
@pytest.mark.long
def test_an_example_learns(example, target):
    job = ROOT / "examples" / example / "job.yaml"
    train(job, **{"resources.actors": 0, "steps": 100_000})
    assert score(episodes=20) > target  # Without a memory, the last stays below 60.


@pytest.mark.long
def test_the_example_of_an_algorithm_learns_with_its_update_compiled(caplog):
    assert train(ROOT / "examples/algorithm/aux_ppo.yaml", **{"resources.actors": 0}).eval_return >= 400
    assert not caplog.text
