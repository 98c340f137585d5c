"""Brax, MuJoCo Playground and VMAS themselves."""

import numpy as np
import pytest
import torch
from rig import Rig, rows, small_job, tensor, train

import trouper
from trouper.api.evaluation import evaluate_run


@pytest.mark.long
def test_ppo_learns_braxs_inverted_pendulum():
    pytest.importorskip("brax")
    env = {"source": "brax", "id": "inverted_pendulum", "kwargs": {"episode_length": 100}}
    job = small_job(env, 1, 128, 16, steps=120_000, algorithm={"epochs": 4, "lr": 2e-3})
    train(job, steps=60_000)
    assert rows("run")[0]["episode_return"] < 20
    resumed = trouper.resume("run", overrides={"steps": 120_000}, progress=False)
    assert (resumed.weights_sha256, resumed.exact) == (train(job, "straight").weights_sha256, True)
    assert evaluate_run("run", ["evaluation.episodes=128"]).mean_return > 90


@pytest.mark.long
def test_a_playground_env_keeps_its_final_observations_and_starts_each_episode_anew():
    pytest.importorskip("mujoco_playground")
    env = {"source": "brax", "id": "CartpoleBalance", "kwargs": {"episode_length": 5}}
    (fragment,) = Rig(small_job(env, 1, 3, 10)).collect()
    assert np.argwhere(fragment.truncated)[:, 0].tolist() == [4] * 3 + [9] * 3
    assert not fragment.terminated.any()
    seen, finals = fragment.observations["obs"], fragment.final_observations["obs"][:3]
    assert len(np.unique(seen[::5, :, 0])) == 9
    # The cart's place, one step of 0.01 s on at its new speed.
    np.testing.assert_allclose(finals[:, 0], seen[4, :, 0] + 0.01 * finals[:, 3], atol=1e-3)


@pytest.mark.long
def test_a_brax_env_that_resets_itself_reports_time_outs_and_bootstraps_from_the_last_observation():
    pytest.importorskip("brax")
    (fragment,) = Rig(small_job(tensor("brax_as_created"), 1, 2, 10)).collect()
    assert (fragment.truncated.sum(), fragment.terminated.sum()) == (4, 0)
    np.testing.assert_array_equal(
        fragment.final_observations["obs"], fragment.observations["obs"][:-1][fragment.truncated]
    )


def test_vmas_steps_as_it_does_by_itself_and_resets_only_what_has_ended():
    vmas = pytest.importorskip("vmas")
    from trouper.envs.tensor.vmas_envs import maker

    ours, theirs = maker("simple_spread")(3, "cpu"), vmas.make_env("simple_spread", 3)
    actions = torch.rand(3, 3, 2) - 0.5
    ours.reset(seed=5), theirs.reset(seed=5)
    observations, rewards, *_ = ours.step({f"agent_{i}": row for i, row in enumerate(actions)})
    expected, each_reward, *_ = theirs.step(list(actions))
    torch.testing.assert_close([*observations.values(), *rewards.values()], [*expected, *each_reward])
    after, _ = ours.reset(options={"reset_mask": torch.tensor([False, True, False])})
    assert (after["agent_0"] == observations["agent_0"]).all(1).tolist() == [True, False, True]


@pytest.mark.parametrize("continuous", [True, False])
def test_vmas_trains_with_either_kind_of_action_and_resumes_exactly(continuous):
    pytest.importorskip("vmas")
    kwargs = {"n_agents": 2, "max_steps": 9, "continuous_actions": continuous}
    job = small_job({"source": "vmas", "id": "navigation", "kwargs": kwargs}, 1, 16, 4)
    train(job, steps=128)
    resumed = trouper.resume("run", overrides={"steps": 256}, progress=False)
    assert (resumed.weights_sha256, resumed.exact) == (train(job, "straight").weights_sha256, True)


@pytest.mark.long
@pytest.mark.parametrize(("name", "contacts"), [("CheetahRun", 200_000), ("HumanoidWalk", 400_000)])
def test_playgrounds_warp_branch_traces_with_room_for_every_envs_contacts(name, contacts):
    """Tracing is all that a machine without a GPU can do in reasonable time."""
    pytest.importorskip("mujoco_playground")
    from trouper.envs.tensor import jax_envs, playground

    jax, envs = jax_envs.jax, 4096
    program = jax_envs._Program(playground.load(name, envs, "cpu", {"impl": "warp"})[0])
    carry = program.reset.eval_shape(jax.random.PRNGKey(0), envs, None)
    after, (rewards, *_) = program.step.eval_shape(carry, np.zeros((envs, program.env.action_size), np.float32), None)
    assert (rewards.shape, after.state.data._impl.naconmax) == ((envs,), contacts)
    assert program.env.mjx_model._impl.sensor_plain_types >= 2**32


@pytest.mark.long
def test_playgrounds_domain_randomisation_gives_each_env_its_own_model_at_full_precision(monkeypatch):
    registry = pytest.importorskip("mujoco_playground").registry
    from trouper.envs.tensor import jax_envs

    jax = jax_envs.jax

    def weaken_some_motors(model, keys):
        is_weak = jax.vmap(jax.random.bernoulli)(keys)
        axes = jax.tree.map(lambda _: None, model).tree_replace({"actuator_gear": 0})
        return model.tree_replace({"actuator_gear": model.actuator_gear * ~is_weak[:, None, None]}), axes

    monkeypatch.setattr(registry, "get_domain_randomizer", lambda name: weaken_some_motors)
    monkeypatch.setattr(jax_envs, "_programs", {})
    envs = jax_envs.maker("CartpoleBalance")(num_envs=16, device="cpu")

    def moved(seed):
        envs.reset(seed)
        return (envs.step(torch.ones(16, 1))[0][:, 3] > 0.05).tolist()

    assert 2 < sum(first := moved(1)) < 14
    assert moved(2) != first == moved(1)
    traced = str(envs._program.step.trace(envs._carry, np.ones((16, 1), np.float32), envs._models).jaxpr)
    assert traced.count("dot_general") == traced.count("precision=(Precision.HIGHEST") > 0
