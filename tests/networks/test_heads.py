import numpy as np
import pytest
import torch
from rig import Rig, replay_job, toy

from trouper.networks.policies import acting_policy


def scores_of(policy, observations):
    return policy.step(observations, None)[0]


def trained(job):
    """A rig whose policy has taken some updates, and observations for it."""
    rig = Rig(job)
    for _ in range(3):
        rig.learn()
    observations = {name: values[0] for name, values in rig.collect()[0].observations.items()}
    features = rig.learner.model.normalize({name: torch.tensor(values) for name, values in observations.items()})
    return rig, acting_policy(rig.plan.setup.model_config, rig.learner.weights()), observations, features


@pytest.mark.parametrize("duelling", [False, True])
@pytest.mark.parametrize("distributional", [False, {"atoms": 7}])
@pytest.mark.parametrize("layer_norm", [False, True])
def test_the_actors_action_values_are_the_learners(duelling, distributional, layer_norm):
    keys = {"duelling": duelling, "distributional": distributional, "layer_norm": layer_norm}
    rig, policy, observations, features = trained(replay_job("dqn", "Acrobot-v1", algorithm=keys))
    expected = rig.learner.model(features).values.detach()
    torch.testing.assert_close(torch.tensor(scores_of(policy, observations)), expected, atol=1e-4, rtol=1e-4)


def test_the_actors_squashed_samples_are_the_learners():
    rig, policy, observations, features = trained(replay_job("sac", toy("Strict", actions="uneven")))
    noise = policy.head().noise(np.random.default_rng(0), len(features.flat))
    expected = rig.learner.model(features).sample(torch.tensor(noise[:, -2:]))
    torch.testing.assert_close(torch.tensor(policy.head().sample(scores_of(policy, observations), noise)), expected)


@pytest.mark.parametrize("name", ["sac", "td3"])
def test_the_warm_up_is_uniform_over_the_box(name):
    actions = Rig(replay_job(name, "Pendulum-v1", envs=8, length=250)).collect()[0].actions
    assert np.histogram(actions, 4, (-1, 1))[0] / actions.size == pytest.approx([0.25] * 4, abs=0.04)


def test_td3_explores_with_the_noise_that_was_asked_for():
    _, policy, observations, _ = trained(replay_job("td3", "Pendulum-v1", algorithm={"exploration_noise": 0.07}))
    head, scores = policy.head(), scores_of(policy, observations)[:1].repeat(5000, 0)
    shifts = head.sample(scores, head.noise(np.random.default_rng(0), 5000)) - head.best(scores)
    assert shifts.std() == pytest.approx(0.07, rel=0.05)


def test_each_shard_has_its_own_epsilon():
    keys = {"epsilon": 0.6, "epsilon_spread": 4, "updates_per_step": 0.001}
    job = replay_job("dqn", toy("Counter", constant=True), shards=3, envs=10, length=400, steps=10**6, algorithm=keys)
    rig = Rig(job)
    rig.learn()
    best = scores_of(
        acting_policy(rig.plan.setup.model_config, rig.learner.weights()), {"obs": np.zeros((1, 1), np.float32)}
    ).argmax()
    at_random = [2 * (fragment.actions != best).mean() for fragment in rig.collect()]
    assert at_random == pytest.approx([0.6, 0.6**3, 0.6**5], abs=0.035)
