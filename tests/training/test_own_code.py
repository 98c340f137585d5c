import shutil
from pathlib import Path

import numpy as np
import own_code
import pytest
import torch
from rig import ROOT, Rig, replay_job, rows, small_job, task, timeless_rows, toy, train

import trouper
from trouper.accel import compiling, scheduling
from trouper.api.training import check
from trouper.storage.run_folder import RunFolder

HABITS = {"encoder": own_code.Habits, "encoder_kwargs": {"width": (4, 3)}}
A2C = {"algorithm": {"name": "a2c:A2c"}, "module_paths": [str(ROOT / "examples/algorithm")]}


def arrays(run, which=None):
    return RunFolder(run).checkpoints.policy(which).weights.unpack()


@pytest.mark.parametrize(
    "job",
    [
        small_job(task("Console", "NEXT_STEP", picture=True), network={"memory": "lstm", "critic_only": "view"}),
        small_job(task("Console"), algorithm="impala", network={"memory": "gru", **HABITS}),
        replay_job("sac", "Pendulum-v1", network={**HABITS, "hidden": [8]}),
        replay_job("dqn", toy("stacked")),
        small_job("CartPole-v1", algorithm={"name": own_code.Jitter, "size": 0.1}),
        small_job(task("Console"), network={"memory": "lstm"}, **A2C),
    ],
)
def test_a_run_in_parts_equals_the_straight_run_and_leaves_the_callers_generator_alone(job):
    before = torch.get_rng_state()
    straight = train(job, "straight", steps=192)
    trouper.load_policy("straight")
    assert torch.equal(before, torch.get_rng_state())
    torch.rand(1)
    train(job, steps=96)
    result = trouper.resume("run", overrides={"steps": 192}, progress=False)
    assert (result.weights_sha256, result.exact) == (straight.weights_sha256, True)
    assert timeless_rows("run") == timeless_rows("straight")


@pytest.mark.parametrize(
    "job", [small_job("Pendulum-v1"), replay_job("td3", "Pendulum-v1"), replay_job("dqn", "CartPole-v1")]
)
def test_an_encoder_learns_but_for_its_frozen_layers(job):
    train(job, network=HABITS, checkpoint={"every_steps": 128})
    first, last = arrays("run", RunFolder("run").checkpoints.steps()[0]), arrays("run")
    changed = {name.split("module.")[1] for name in first if "module." in name and (first[name] != last[name]).any()}
    assert changed == {f"layers.{i}.{kind}" for i in (0, 1) for kind in ("weight", "bias")}


def test_dropout_and_batch_norm_do_not_part_the_learner_from_the_actors():
    rig = Rig(small_job("CartPole-v1", network=HABITS, algorithm={"epochs": 1, "minibatches": 1, "lr": 0.05}))
    assert max(abs(rig.learn()["kl"]) for _ in range(4)) < 1e-7


def test_an_algorithm_of_the_users_changes_the_weights_and_is_logged():
    result = train(small_job("Pendulum-v1", algorithm="own_code:Jitter", checkpoint={"every_steps": 128}))
    assert (result.updates, [row["mine"] for row in rows("run")]) == (24, list(range(1, 9)))
    assert (arrays("run", 128)["log_std"] != arrays("run")["log_std"]).all()


def test_an_algorithm_may_take_second_derivatives_and_cannot_turn_dropout_on():
    metrics = Rig(small_job("Pendulum-v1", network=HABITS, algorithm="own_code:Curved")).learn()
    assert metrics["gap"] < 1e-5 < metrics["curvature"]


@pytest.mark.parametrize("name", ["sac", "td3"])
def test_an_encoder_is_never_run_on_two_threads(name, monkeypatch):
    monkeypatch.setattr(compiling, "usable_cpus", lambda: 2)
    monkeypatch.setattr(scheduling, "_LONG_SECONDS", 0)
    train(replay_job(name, "Pendulum-v1", steps=64), **{"network.encoder": "own_code:Stashing"})
    assert len(own_code.Stashing.threads) == 1


@pytest.mark.parametrize(("keys", "count"), [({}, 512), ({"rewards": False}, 0)])
def test_a_warm_start_scales_rewards_only_if_its_job_does(keys, count):
    train(small_job("Pendulum-v1", normalize={"rewards": True}), "old")
    train(small_job("Pendulum-v1", normalize=keys, network={"init_from": "old"}))
    assert arrays("run")["return_moments.count"] == count


def test_its_failure_shows_its_own_traceback():
    with pytest.raises(trouper.RunError, match=r"(?s)^own_code:Jitter, step 64: .*own_code\.py.*my mistake$"):
        train(small_job("Pendulum-v1", algorithm={"name": "own_code:Jitter", "fail_at": 64}))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("network.encoder=own_code:Habit", "did you mean Habits?"),
        ("network.encoder=own_code:Shapeless", "for 3 it gave torch.float32 of shape ()"),
        ("network.encoder=own_code:Mismatched", "own_code.py:"),
        ("network.encoder=builtins:dict", "must give a torch.nn.Module"),
        ("network.encoder=own_code:Habits network.encoder_kwargs.widht=3", "widht"),
        ("network.encoder=own_code:Impure network.encoder_kwargs.how=running", "changes mean"),
        ("network.encoder=own_code:Impure network.encoder_kwargs.how=random", "draw no random numbers"),
        ("network.encoder=own_code:Impure network.encoder_kwargs.how=batch", "the others in its batch"),
        ("network.encoder=own_code:Impure network.encoder_kwargs.how=loose", "register_buffer"),
        ("network.encoder=__main__:Mine", "a script or a notebook defined"),
        ("algorithm=own_code:Forgetful", "add load_state_dict"),
        ("algorithm=own_code:Jitter algorithm.sise=1", "it takes: size, fail_at"),
        ("algorithm=own_code:Jitter replay.n_step=2", "has no replay"),
        ("algorithm=nowhere:Mine", "no module 'nowhere'"),
        ("algorithm=own_code:", "module:name"),
    ],
)
def test_a_mistake_in_own_code_refuses_the_job(words, expected):
    with pytest.raises(trouper.JobError, match=r"^argument ") as caught:
        check(
            {"env": "CartPole-v1"},
            [word.replace("=own_code:", '="own_code:') + '"' if word.endswith(":") else word for word in words.split()],
        )
    assert expected in str(caught.value)


def test_an_encoder_that_changed_after_training_is_named():
    shutil.copytree(ROOT / "examples/encoder", "mine")
    train("mine/job.yaml", steps=1, **{"resources.actors": 0})
    module = __import__("gated")
    module.Gated = lambda shapes, width, original=module.Gated: original(shapes, width + 1)
    with pytest.raises(trouper.JobError, match=r"was \(64, 64\), and is now \(64, 65\)"):
        trouper.load_policy("run")


@pytest.mark.parametrize(("first", "second"), [("ppo", "impala"), ("sac", "sac"), ("td3", "td3")])
def test_a_warm_start_takes_the_weights_and_the_shape_and_needs_its_origin_only_once(first, second):
    def job(name, **keys):
        if name in ("ppo", "impala"):
            return small_job("Pendulum-v1", algorithm={"name": name, **keys}, network={})
        return replay_job(name, "Pendulum-v1", algorithm=keys, network={})

    train(job(first, lr=0.01), "old", network={"hidden": [9], "activation": "elu"})
    train(
        job(second, lr=0), **{"network.init_from": "old", "env": {"id": "Pendulum-v1", "kwargs": {"g": 5}}, "seed": 1}
    )
    old, new = arrays("old"), arrays("run")
    assert all((old[name] == new[name]).all() for name in old if name.startswith(("policy", "critic", "log_std")))
    assert new["observation_moments.0.count"] == 512
    if first != "ppo":
        critics = [
            RunFolder(run).checkpoints.state(256)["learner"]["algorithm"]["attributes"]["critics"]
            for run in ("old", "run")
        ]
        np.testing.assert_equal(*critics)
    expected = trouper.resume("run", progress=False).weights_sha256
    trouper.resume("old", overrides={"steps": 300}, progress=False)
    assert train("run/job.yaml", "again").weights_sha256 == expected
    shutil.rmtree("old")
    assert trouper.resume("run", overrides={"steps": 300}, progress=False).exact


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("network.hidden=[5]", "network.hidden was (64, 64), and is (5,)"),
        ("env=Acrobot-v1", "the observation was obs (real, (4,))"),
        ("algorithm=dqn", "the algorithm was an on-policy one"),
        ("network.init_from=nowhere", "not a run folder"),
        ("network.init_from.checkpoint=3", "no checkpoint 3"),
    ],
)
def test_a_warm_start_that_does_not_fit_is_refused(words, expected):
    train(small_job("CartPole-v1", steps=1), "jobs/old")
    Path("jobs/job.yaml").write_text("env: CartPole-v1\nnetwork:\n  init_from: old")
    with pytest.raises(trouper.JobError) as caught:
        check("jobs/job.yaml", words.split())
    assert expected in str(caught.value)
