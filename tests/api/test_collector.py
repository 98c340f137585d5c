import runpy

import pytest
import torch
from rig import KUHN, ROOT, SPREAD, TENSOR_CARTPOLE, game, replay_job, small_job, task, toy

import trouper
from trouper.optim import Adam
from trouper.replay import ReplayBuffer


def trained(job):
    """The weights after a policy gradient step on each rollout, whose log-probabilities must be the model's."""
    with trouper.Collector(job) as collector:
        optimizer = Adam(collector.model, 0.05)
        for rollout in collector:
            log_probs = rollout.evaluate().log_probs
            assert rollout.mean((log_probs - rollout.log_probs).abs()) < 1e-4
            optimizer.step(-rollout.mean(log_probs * rollout.standardize(rollout.rewards + rollout.terminated)))
    assert collector.env_steps >= job["steps"]
    assert collector.returns
    return collector.model.state_dict()


@pytest.mark.parametrize("env", ["CartPole-v1", TENSOR_CARTPOLE, task("Console", picture=True), SPREAD])
def test_each_round_acts_with_the_weights_that_it_is_learned_with(env):
    trained(small_job(env, length=32, steps=512, network={"memory": "gru", "memory_size": 4}))


def test_the_result_is_the_same_on_ray():
    job = small_job("CartPole-v1", length=32, steps=512)
    torch.testing.assert_close(trained(job | {"resources": {"actors": 2}}), trained(job), atol=0, rtol=0)


def test_several_policies_each_get_their_rollouts():
    with trouper.Collector(small_job(game("Relay"), policies="separate", steps=64)) as collector:
        assert all(own.keys() == collector.models.keys() and len(own) > 1 for own in collector)
        with pytest.raises(ValueError, match="use `models`"):
            _ = collector.model


def test_a_buffer_gives_n_step_transitions_that_stop_at_endings_and_follows_priorities():
    env = toy("Counter", length=3, ending="terminated")
    with trouper.Collector(replay_job("dqn", env, normalize={"observations": False, "reward_scale": 2})) as collector:
        buffer = ReplayBuffer(collector.model, 100, gamma=0.5, n_step=2, alpha=1)
        with pytest.raises(ValueError, match="empty"):
            buffer.sample(1)
        for rollout in collector:
            buffer.add(rollout)
    assert len(buffer) == 100
    torch.manual_seed(0)
    batch = buffer.sample(500)
    columns = batch.inputs.flat[:, 0], batch.rewards, batch.discounts, batch.next_inputs.flat[:, 0]
    found = {tuple(round(own, 4) for own in row) for row in torch.stack(columns, 1).tolist()}
    assert found == {(0, 3, 0.25, 2), (1, 3, 0, 3), (2, 2, 0, 3), (0, 2, 0.5, 1)}  # The last is of the newest steps.
    buffer.update_priorities(batch.inputs.flat[:, 0] == 1)
    copy = ReplayBuffer(collector.model, 100, gamma=0.5, n_step=2, alpha=1)
    copy.load_state_dict(buffer.state_dict())
    assert (copy.sample(500).inputs.flat[:, 0] == 1).float().mean() > 0.75  # and a third without priorities


def test_a_job_that_needs_a_run_is_refused_and_a_closed_collector_says_so():
    with pytest.raises(trouper.JobError, match="league needs a run"):
        trouper.Collector(small_job(KUHN, league={}))
    with trouper.Collector(small_job("CartPole-v1")) as collector:
        pass
    with pytest.raises(trouper.RunError, match="closed"):
        next(iter(collector))


@pytest.mark.long
def test_the_example_loop_learns(capsys):
    runpy.run_path(str(ROOT / "examples/loop/dqn.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) > 150  # Random play gives 22.
