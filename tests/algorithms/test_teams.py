"""VDN, QMIX and MADDPG, and independent learners with a replay."""

import copy
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from rig import KUHN, Rig, game, replay_job, timeless_rows, train
from team_jobs import FEW, TEAM_JOBS, UNLIKE
from updates import assert_gradients

import trouper
from trouper.algorithms.forking import fork
from trouper.api.training import check
from trouper.learner.update_loop import UpdateLoop, some_minibatches
from trouper.storage.run_folder import RunFolder

SQUAD, COUNT = game("Squad"), "main//team/observation_moments.0.count"


def one_update(monkeypatch, name, env, **algorithm):
    """Gives a copy of an algorithm whose targets lag, a minibatch, and the original after its update on that."""
    given, run = [], UpdateLoop.run
    monkeypatch.setattr(UpdateLoop, "run", lambda loop, batches: given.append(batches) or run(loop, batches))
    keys = {"batch_size": 32, "warmup_steps": 0, "updates_per_step": 0.1, "lr": 0.02, "max_grad_norm": None}
    rig = Rig(replay_job(name, env, keys | algorithm, resources={"actors": 0, "kernels": False}))
    for _ in range(3):
        rig.learn()
    (learner,), batch = rig.learner._learners.values(), some_minibatches(given[-1], 0, 1)
    networks = {key: own for key, own in vars(learner.algorithm).items() if not key.endswith(("optimizer", "update"))}
    before = copy.deepcopy(networks)
    with learner._context.active():
        torch.manual_seed(1)
        learner.algorithm.update(batch)
    return before, batch, learner.algorithm


def mixed(mixer, utilities, state):
    """The paper's mixing network, for one step."""
    hidden = utilities @ mixer.first_weights(state).abs().view(len(utilities), -1) + mixer.first_biases(state)[0]
    return torch.nn.functional.elu(hidden) @ mixer.last_weights(state).abs()[0] + mixer.last_bias(state)[0, 0]


@pytest.mark.parametrize("name", ["vdn", "qmix"])
def test_a_teams_loss_is_the_squared_error_to_the_best_legal_joint_action(monkeypatch, name):
    old, batch, algorithm = one_update(monkeypatch, name, SQUAD)
    model, target, team = old["model"], old["target"].network, batch.team

    def value(networks, mixer, row, inputs, states, acting, actions):
        each = zip(networks.agents, inputs, actions, acting[row], strict=True)
        utilities = torch.stack([own(seen).values[row, action] * acts for own, seen, action, acts in each])
        return utilities.sum() if name == "vdn" else mixed(mixer, utilities, states.parts["privileged"][row, None])

    losses, mixer, target_mixer = [], old.get("mixer"), old.get("target_mixer")
    for row in range(32):
        now = row, batch.inputs, team.inputs, batch.acting, [agent.actions[row] for agent in batch.agents]
        later = row, batch.next_inputs, team.next_inputs, batch.next_acting
        with torch.no_grad():
            legal = product(*(inputs.mask[row].nonzero()[:, 0].tolist() for inputs in batch.next_inputs))
            best = max(legal, key=lambda actions, later=later: value(model, mixer, *later, actions))
            following = value(target, target_mixer and target_mixer.network, *later, best)
        losses.append((value(model, mixer, *now) - team.rewards[row] - team.discounts[row] * following) ** 2)
    parameters = [*model.parameters(), *(mixer.parameters() if mixer else ())]
    assert_gradients(algorithm.optimizer, torch.stack(losses).mean(), parameters)


def test_maddpgs_losses_with_a_discrete_and_a_box_policy(monkeypatch):
    old, batch, algorithm = one_update(monkeypatch, "maddpg", game("Crowd"), output_penalty=0.1)
    model, team, one_hot = old["model"], batch.team, lambda actions: torch.eye(3)[actions]

    def value(critics, states, actions, acting):
        joint = torch.cat([own * acts[:, None] for own, acts in zip(actions, acting.T, strict=True)], 1)
        return critics.body(torch.cat([states.parts["privileged"], joint], 1))[0, :, 0]

    played = [one_hot(batch.agents[0].actions), one_hot(batch.agents[1].actions), batch.agents[2].actions]
    first, second, third = (own.mode() for own in old["target_policies"](batch.next_inputs))
    torch.manual_seed(1)
    value_loss = policy_loss = 0
    for i, (agent, critics) in enumerate(zip(batch.agents, old["critics"], strict=True)):
        later = team.next_inputs, [one_hot(first), one_hot(second), third], batch.next_acting
        targets = agent.rewards + agent.discounts * value(old["target_critics"].network[i], *later)
        value_loss += (value(critics, team.inputs, played, batch.acting) - targets).square().mean() / 3
        outputs = model.agents[i].policy(agent.inputs.flat)
        if i == 2:
            action = outputs.tanh()
        else:
            relaxed = (outputs - torch.rand_like(outputs).log().neg().log()).softmax(1)
            action = one_hot(relaxed.argmax(1)) - relaxed.detach() + relaxed
        found = value(critics, team.inputs, [action if j == i else played[j] for j in range(3)], batch.acting)
        policy_loss += ((0.1 * outputs.square().mean(1) - found) * batch.acting[:, i]).mean() / 3
    assert_gradients(algorithm.critic_optimizer, value_loss, old["critics"].parameters())
    assert_gradients(algorithm.policy_optimizer, policy_loss, model.parameters())


@pytest.mark.parametrize(("name", "best"), [("qmix", 8), ("vdn", 7)])
def test_qmix_finds_the_optimum_of_the_two_step_game_and_vdn_does_not(name, best):
    train(f"{name}-two-step", **{"resources.actors": 0})
    assert trouper.evaluate("run", episodes=1).mean_return == best


@pytest.mark.parametrize("name", TEAM_JOBS)
def test_a_fork_resumes_to_its_originals_weights_with_its_update_compiled(name, caplog):
    job = TEAM_JOBS[name]
    original, own = train(job, "original"), fork(job["algorithm"]["name"], Path("mine.py"))
    train(job, **{"algorithm.name": own, "stop.at_step": 128})
    resumed = trouper.resume("run", overrides={"stop.at_step": None}, progress=False)
    assert (resumed.weights_sha256, resumed.inexact_reasons) == (original.weights_sha256, [])
    assert timeless_rows("run") == timeless_rows("original")
    assert not caplog.text


@pytest.mark.parametrize("name", ["qmix", "vdn", "maddpg", "dqn", "sac"])
@pytest.mark.long
def test_two_actors_give_the_weights_of_none_after_the_loss_of_an_actor_and_of_a_replay_shard(name):
    job = TEAM_JOBS[name] | {"checkpoint": {"every_steps": 128}}
    killed = train(job, "killed", callbacks="team_jobs:kill_once", **{"resources.actors": 2})
    assert (killed.weights_sha256, killed.exact, killed.restarts) == (train(job).weights_sha256, True, 2)
    assert timeless_rows("killed") == timeless_rows("run")


@pytest.mark.parametrize("name", ["qmix", "dqn"])
def test_two_learners_resume_exactly(name):
    job = TEAM_JOBS[name] | {"resources": {"actors": 0, "learners": 2}}
    train(job, **{"stop.at_step": 128})
    resumed = trouper.resume("run", overrides={"stop.at_step": None}, progress=False)
    assert (resumed.weights_sha256, resumed.exact) == (train(job, "whole").weights_sha256, True)


def test_each_policy_of_sac_holds_the_entropy_of_its_own_actions_and_keeps_its_own_critics():
    job = replay_job("sac", UNLIKE, FEW)
    learners = Rig(job).learner._learners.values()
    assert [own.algorithm.target_entropy for own in learners] == pytest.approx(np.log([3, 5]) / 2)
    train(job, "first")
    train(job, **{"network.init_from": "first", "algorithm.lr": 0, "normalize.observations": True})
    for agent, size, actions in (("speaker_0", 3, 3), ("listener_0", 11, 5)):
        first, second = (trouper.load_policy(run, agent) for run in ("first", "run"))
        assert first.q_values(np.zeros(size, np.float32)).shape == (actions,)
        ours, theirs = (own._critics._critics.state_dict() for own in (first, second))
        torch.testing.assert_close(ours, theirs)


def test_a_teams_policy_is_loaded_and_warm_started_with_its_mixer():
    job = TEAM_JOBS["qmix"]
    train(job, "first")
    assert trouper.load_policy("first").act(np.zeros(2, np.float32), mask=[0, 0, 1]) == 2
    train(job, **{"network.init_from": "first", "algorithm.lr": 0})
    states = (trouper.load_policy(run).trained.learner_state()["policies"]["main/team/"] for run in ("first", "run"))
    first, second = (state["algorithm"]["attributes"]["mixer"] for state in states)
    np.testing.assert_equal(first, second)
    counts = (RunFolder(run).checkpoints.policy(None).weights.array(COUNT) for run in ("first", "run"))
    assert list(counts) == [256, 512]


def test_a_team_that_starts_from_independent_policies_has_their_weights_as_targets_and_one_reward_scale():
    keys = {"policies": "separate", "normalize": {"rewards": True}}
    train(replay_job("dqn", game("Relay"), FEW, **keys), "first")
    train(replay_job("vdn", game("Relay"), FEW | {"lr": 0, "tau": 1e-9}, network={"init_from": "first"}, **keys))
    first, second = (trouper.load_policy("run", name) for name in "ab")
    assert first._policy.reward_divisor == second._policy.reward_divisor
    rig = Rig(first.trained.draft().job())
    rig.learner.load(first.trained.learner_state(), first.trained.saved.weights)
    (learner,) = rig.learner._learners.values()
    torch.testing.assert_close(list(learner.algorithm.target.network.parameters()), list(learner.model.parameters()))


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (replay_job("qmix", "CartPole-v1"), "trains several agents, and CartPole-v1 has one"),
        (replay_job("vdn", game("Crowd")), "vdn needs Discrete actions"),
        (replay_job("dqn", game("Crowd")), "dqn needs Discrete actions.*of several kinds"),
        (replay_job("qmix", SQUAD, network={"central_critic": True}), "sees the whole team already"),
        (replay_job("dqn", SQUAD, network={"central_critic": True}), "no critic to make central"),
        (replay_job("dqn", KUHN, replay={"on_device": True}), "one agent only"),
        (replay_job("dqn", KUHN, replay={"hindsight": True}), "for an env with one agent"),
        (replay_job("vdn", SQUAD, league={"sides": ["red_0", "red_[12]"]}), "give each side its own"),
    ],
)
def test_a_job_that_could_not_work_is_refused(job, message):
    with pytest.raises(trouper.JobError, match=message):
        check(job)
