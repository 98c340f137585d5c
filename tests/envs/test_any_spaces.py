import tempfile

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from rig import MODES, Rig, replay_job, rows, small_job, task, train
from task_envs import Console, Spaced

import trouper
from trouper.api.training import check

shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
DTYPES = ["float16", "float32", "float64", "int8", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
boxes = st.builds(
    lambda s, d, low: spaces.Box(low, low + 7, s, np.dtype(d)), shapes, st.sampled_from(DTYPES), st.integers(0, 9)
)
simple = (
    boxes
    | st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-2, 2))
    | st.builds(
        lambda s, n, start: spaces.MultiDiscrete(
            np.full((2, *s), n) + np.arange((2, *s)[-1]), start=np.full((2, *s), start)
        ),
        shapes,
        st.integers(1, 3),
        st.integers(-2, 2),
    )
    | st.builds(lambda s: spaces.MultiBinary([2, *s]), shapes)
)
pictures = st.builds(
    lambda shape, dtype: spaces.Box(0, 255 if dtype == "uint8" else 1, shape, np.dtype(dtype)),
    st.sampled_from([(9, 7), (15, 17, 3), (2, 6, 6), (2, 8, 8, 3)]),
    st.sampled_from(["uint8", "float32", "bool"]),
)


def nested(leaves):
    def groups(inner):
        members = st.dictionaries(st.sampled_from("zab"), inner, min_size=1)
        return st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple) | members.map(
            lambda d: spaces.Dict(list(d.items()))
        )

    return st.recursive(leaves, groups, max_leaves=4)


@settings(max_examples=40)
@given(
    nested(simple | pictures),
    nested(simple),
    st.sampled_from(["ppo", "impala"]),
    st.sampled_from(["none", "lstm", "gru"]),
    st.sampled_from([None, *MODES]),
)
def test_any_nested_spaces_train_and_every_action_is_inside_its_space(observations, actions, name, memory, mode):
    Spaced.GIVEN = observations, actions
    job = small_job(
        task("Spaced", mode),
        shards=1,
        steps=32,
        network={"memory": memory, "hidden": [8]},
        tracking={"tensorboard": False},
    )
    with tempfile.TemporaryDirectory() as out:
        train(job, out, algorithm={"name": name, "minibatches": 1, **({"epochs": 1} if name == "ppo" else {})})
        assert max(abs(row["kl"]) for row in rows(out)[: 2 if name == "ppo" else 1]) < 1e-6
        policy = trouper.load_policy(out, seed=0)
    for deterministic in (True, False, False):
        assert policy.act(observations.sample(), deterministic=deterministic) in actions


@settings(max_examples=20)
@given(nested(simple | pictures), st.sampled_from(["sac", "td3", "dqn"]))
@pytest.mark.long
def test_any_nested_observation_trains_from_replay(observations, name):
    Spaced.GIVEN = observations, spaces.Discrete(3) if name == "dqn" else spaces.Box(-2, 1, (2,))
    with tempfile.TemporaryDirectory() as out:
        assert train(replay_job(name, task("Spaced"), steps=48, length=6), out).updates
        assert trouper.load_policy(out).act(observations.sample()) in Spaced.GIVEN[1]


@pytest.mark.parametrize(
    ("form", "where", "mode"),
    [
        ("flat", "obs", None),
        ("flat", "obs", "SAME_STEP"),
        *((f, "info", m) for f in ("flat", "list", "nested") for m in (None, *MODES)),
    ],
)
def test_a_mask_over_mixed_actions_is_obeyed_in_each_form(form, where, mode):
    train(small_job(task("Console", mode, form=form, where=where), steps=96, evaluation={"episodes": 2}))
    env, policy = Console(form, where), trouper.load_policy("run", seed=0)
    observation, info = env.reset(seed=0)
    for _ in range(10):
        probabilities = policy.probabilities(observation, info.get("action_mask"))
        assert ((probabilities > 0) == np.concatenate(env.legal)).all()
        assert probabilities.sum() == pytest.approx(5)
        observation, *_, info = env.step(policy.act(observation, info.get("action_mask"), deterministic=False))
    with pytest.raises(ValueError, match="allows no action"):
        policy.act(observation, [0, 0] + [1] * 11)


@pytest.mark.parametrize(
    ("shape", "network", "expected"),
    [
        ((84, 84), {}, (1, 84, 84)),
        ((4, 84, 84), {}, (4, 84, 84)),
        ((48, 64, 3), {}, (3, 48, 64)),
        ((4, 20, 30, 3), {}, (12, 20, 30)),
        ((4, 3, 20, 30), {}, (12, 20, 30)),
        ((8, 8, 111), {}, (111, 8, 8)),
        ((119, 8, 8), {}, (119, 8, 8)),
        ((8, 8, 11), {"channels": "first"}, (8, 8, 11)),
        ((4, 128), {}, None),
        ((3, 3, 2), {}, None),
        ((84, 84, 3), {"encoder": "flat"}, None),
    ],
)
def test_which_boxes_are_pictures_and_where_their_channels_are(shape, network, expected):
    pictures = Rig(small_job(task("Spot", shape=shape), shards=1, network=network)).plan.spaces.pictures
    assert [leaf.picture_shape for leaf in pictures] == [expected] * bool(expected)


@pytest.mark.parametrize(
    ("env", "words", "expected"),
    [
        (
            task("Console"),
            "algorithm=sac",
            "sac needs Box or Discrete actions, and this env's are a Dict or Tuple; use ppo",
        ),
        (task("Console"), "algorithm=td3", "td3 needs Box actions"),
        (task("Console"), "algorithm=dqn", "dqn needs Discrete actions"),
        ("Pendulum-v1", "algorithm=crossq network.memory=lstm", "trains no recurrent policy; use sac"),
        ("CartPole-v1", "network.memory=gru algorithm.minibatches=33", "only 32 envs"),
        ("CartPole-v1", "network.critic_only=state", "needs a Dict or Tuple observation"),
        (task("Privileged"), "network.critic_only=[state.secrt]", "did you mean state.secret?"),
        (task("Privileged"), "network.critic_only=[state,sign]", "nothing to see"),
        (task("Privileged"), "network.critic_only=state algorithm=dqn", "no separate critic"),
        ("CartPole-v1", "network.encoder=natur", "must be nature, resnet"),
        ("CartPole-v1", "network.encoder_kwargs.width=3", "a module of your own"),
    ],
)
def test_an_unsupported_pairing_is_refused_at_check(env, words, expected):
    with pytest.raises(trouper.JobError) as caught:
        check({"env": env}, words.split())
    assert expected in str(caught.value)
