"""The job's bodies, heads and recurrent cores, built in and the user's."""

from pathlib import Path

import numpy as np
import pytest
import torch
from rig import KUHN, ROOT, TENSOR_CARTPOLE, TENSOR_PENDULUM, Rig, replay_job, small_job, timeless_rows, toy, train

import trouper
from trouper.api.export import export
from trouper.api.training import check
from trouper.storage.run_folder import RunFolder

GATED = {"body": "own_networks:Gated", "body_kwargs": {"sizes": (6,), "dropout": 0.3}}
MASKED, SHORT = toy("Strict", mask="obs"), {"id": "Pendulum-v1", "kwargs": {"max_episode_steps": 5}}
ON_POLICY = {
    "bodies apart": (SHORT, {"actor": GATED, "critic": {"body": "residual", "hidden": [8], "batch_norm": True}}),
    "a residual actor": ("CartPole-v1", {"body": "residual", "hidden": [8, 8], "activation": "mish"}),
    "a Box head": (SHORT, {"head": "own_networks:Normal", "hidden": [8]}),
    "a masked head": (MASKED, {"head": "own_networks:Choice", "hidden": []}),
    "a head in a game": (KUHN, {"head": "own_networks:Choice"}),
    "a head on tensors": (TENSOR_PENDULUM, {"head": "own_networks:Normal"}),
    "torch's cell": (SHORT, {"memory": "torch.nn:GRUCell", "memory_size": 4}),
    "a core": (SHORT, {"memory": "own_networks:Leaky", "memory_size": 4}),
    "a core that unrolls": (TENSOR_CARTPOLE, {"memory": "own_networks:Unrolled", "memory_size": 4}),
}
SQUASHED = {"head": "own_networks:Normal", "head_kwargs": {"squashed": True}, "hidden": [8]}
JOBS = {
    **{name: small_job(env, algorithm={"epochs": 1}, network=network) for name, (env, network) in ON_POLICY.items()},
    "sac with dropout": replay_job("sac", SHORT, network=SQUASHED | {"critic": GATED}),
    "sac with a masked head": replay_job("sac", MASKED, network={"head": "own_networks:Choice", "hidden": [8]}),
    "sac on tensors": replay_job("sac", TENSOR_PENDULUM, network=SQUASHED),
    "td3 with batch norm": replay_job(
        "td3", SHORT, network={"hidden": [8], "critic": {"batch_norm": True}}, resources={"actors": 0, "learners": 2}
    ),
    "dqn": replay_job("dqn", "CartPole-v1", network={"body": "residual", "hidden": [8]}),
}


@pytest.mark.parametrize("name", ON_POLICY)
def test_the_learners_probabilities_are_the_actors(name):
    job = JOBS[name] | {"algorithm": {"epochs": 1, "minibatches": 1, "lr": 0 if JOBS[name]["env"] is KUHN else 0.02}}
    rig = Rig(job | {"normalize": {"observations": False}})
    assert max(abs(rig.learn()["kl"]) for _ in range(4)) < 1e-6


@pytest.mark.parametrize("name", JOBS)
def test_a_run_in_parts_equals_the_straight_run(name):
    straight = train(JOBS[name], "straight", steps=128, evaluation=False)
    train(JOBS[name], steps=64, evaluation=False)
    resumed = trouper.resume("run", overrides={"steps": 128}, progress=False)
    assert (resumed.weights_sha256, resumed.exact) == (straight.weights_sha256, True)
    assert timeless_rows("run") == timeless_rows("straight")


@pytest.mark.long_after_the_first
@pytest.mark.parametrize("name", ["a Box head", "bodies apart", "a masked head", "a core", "sac with dropout", "dqn"])
def test_it_exports(name):
    train(JOBS[name], steps=64)
    assert export("run", Path("policy.onnx"))  # which compares the graph with the policy


def test_a_loaded_policy_with_a_head_of_the_users_masks_and_samples():
    train(small_job("Acrobot-v1", network={"head": "own_networks:Choice"}))
    policy, observation, mask = trouper.load_policy("run", seed=0), np.ones(6), [True, False, True]
    probabilities = policy.probabilities(observation, mask)
    drawn = np.bincount([policy.act(observation, mask, deterministic=False) for _ in range(1000)], minlength=3)
    assert (probabilities[1], drawn[1]) == (0, 0)
    assert drawn / 1000 == pytest.approx(probabilities, abs=0.06)


def test_each_network_has_its_own_layers_and_rate():
    network = {"hidden": [5], "actor": {"activation": "silu"}, "critic": {"hidden": [7, 3]}}
    train(
        small_job(
            "CartPole-v1", algorithm={"lr": 0, "critic_lr": 0.01}, network=network, checkpoint={"every_steps": 128}
        )
    )
    saved = RunFolder("run").checkpoints
    first, last = (saved.policy(step).weights.unpack() for step in saved.steps())
    layers = [name for name in first if name.endswith("weight")]
    assert {name: (first[name].shape, (first[name] != last[name]).any()) for name in layers} == {
        "policy.0.weight": ((5, 4), False),
        "policy.1.weight": ((2, 5), False),
        "critic.0.weight": ((7, 4), True),
        "critic.1.weight": ((3, 7), True),
        "critic.2.weight": ((1, 3), True),
    }
    assert np.isfinite(trouper.load_policy("run").value([0.0] * 4))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("network.activation=swish", "must be 'tanh', 'relu'"),
        ("network.actor.body=resnet", "must be mlp, residual, or module:name"),
        ("network.body=residual network.hidden=[8,16]", "need one width"),
        ("network.body_kwargs.size=3", "body_kwargs are for a module of your own"),
        ("network.critic.body=own_networks:Gated network.critic.hidden=[3]", "give it body_kwargs instead"),
        ("network.critic.body=own_networks:Gatd", "did you mean Gated?"),
        ("network.actor.body=own_networks:Centring", "the others in its batch"),
        ("network.actor.body=torch.nn:Flatten", "network.actor.body"),
        ("network.head=own_networks:Bare", "must give one of torch.distributions"),
        ("network.head=own_networks:Normal", "must be torch.int64 of shape (3,)"),
        ("network.head=own_networks:Choice algorithm=dqn", "has no distribution"),
        ("network.critic.hidden=[3] algorithm=dqn", "has no separate critic"),
        ("network.memory=own_networks:Unrolled network.memory_kwargs.leak=0.1", "its unroll gives other outputs"),
        ("network.memory=torch.nn:LSTMCell", "torch.nn:LSTMCell"),
    ],
)
def test_a_mistake_refuses_the_job(words, expected):
    with pytest.raises(trouper.JobError) as caught:
        check({"env": "CartPole-v1"}, words.split())
    assert expected in str(caught.value)


def test_the_flat_inputs_are_the_same_with_an_encoder_of_the_users():
    network = {"encoder": "aux_ppo:Encoder"}
    job = small_job("CartPole-v1", module_paths=[str(ROOT / "examples/algorithm")])
    flats = []
    for own in (job, job | {"network": network}):
        with trouper.Collector(own) as collector:
            flats.append(collector.model.normalize({"obs": torch.arange(8.0).view(2, 4)}).flat)
    assert torch.equal(*flats)
