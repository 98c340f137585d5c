from functools import partial

import numpy as np
import pytest
import torch
from rig import small_job, toy, train
from user_envs import Entities, ManyStates

import trouper
from trouper.api.trained import model_config_of
from trouper.devices.settings import DeviceSettings
from trouper.networks.policies import acting_policy
from trouper.storage.run_folder import RunFolder

user = partial(toy, module="user_envs")


def samples(count):
    seen = [Entities().reset(seed=seed)[0] for seed in range(count)]
    return {f"obs.{key}": np.array([own[key] for own in seen]) for key in seen[0]}


def encoded(observations, **overrides):
    """What the networks of a trained policy are given, by key."""
    train(small_job(user("Entities"), steps=1024, network={"encoder": "flat"}), **overrides)
    saved = RunFolder("run").checkpoints.policy(None)
    model = acting_policy(model_config_of(saved), saved.weights, DeviceSettings()).model
    found = {
        leaf.name: model._normalise_leaf(leaf, torch.tensor(observations[leaf.name])) for leaf in saved.spaces.inputs
    }
    in_numpy = acting_policy(model_config_of(saved), saved.weights)._encoders
    for name, values in found.items():
        assert values.numpy() == pytest.approx(in_numpy[name](observations[name]), abs=1e-5)
    return {name: values.numpy().reshape(observations[name].shape) for name, values in found.items()}


def test_flags_stay_flags_and_rows_share_their_statistics():
    given = encoded(raw := samples(500))
    assert np.array_equal(given["obs.present"], raw["obs.present"])
    assert np.array_equal(given["obs.rows"][..., 2], raw["obs.rows"][..., 2])
    columns = raw["obs.rows"][..., :2]
    assert given["obs.rows"][..., :2] == pytest.approx((columns - columns.mean((0, 1))) / columns.std((0, 1)), abs=0.15)
    assert len(np.unique(given["obs.rows"][..., 0][raw["obs.present"] == 0])) == 1
    assert (given["obs.grid"].std(), len(np.unique(given["obs.grid"][..., 0]))) == (pytest.approx(1, abs=0.05), 6)


def test_normalising_can_be_set_by_key():
    given = encoded(raw := samples(500), **{"normalize.observations": ["speed"]})
    assert [name for name in raw if not np.array_equal(given[name], raw[name])] == ["obs.speed"]
    assert given["obs.speed"].std() == pytest.approx(1, abs=0.1)
    assert trouper.resume("run", overrides={"steps": 1100}, progress=False).exact


def test_a_key_that_the_observation_lacks_is_refused():
    with pytest.raises(trouper.JobError, match=r"normalize\.observations names 'sped'.*did you mean speed"):
        train(small_job(user("Entities"), normalize={"observations": ["sped"]}))


def test_a_million_states_are_told_apart_by_a_small_network():
    train(small_job(user("ManyStates"), 2, 8, 16, steps=6000, algorithm={"lr": 3e-3}))
    policy, saved = trouper.load_policy("run"), RunFolder("run").checkpoints.policy(None)
    assert {state: policy.act(state) for state in ManyStates.ANSWERS} == ManyStates.ANSWERS
    assert saved.weights.data.nbytes < 300_000
    every = {"obs": np.arange(5, 10**6 + 5, 997)}
    in_numpy = acting_policy(model_config_of(saved), saved.weights)._encoders["obs"](every["obs"])
    model = acting_policy(model_config_of(saved), saved.weights, DeviceSettings()).model
    assert np.array_equal(model.normalize({"obs": torch.tensor(every["obs"])}).flat, in_numpy)
    assert len(np.unique(in_numpy, axis=0)) == len(in_numpy)
