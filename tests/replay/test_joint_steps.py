"""What the replay gives to the algorithms of several agents, checked against the games' own rules."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from rig import Rig, game, replay_job

from trouper.learner.update_loop import UpdateLoop
from trouper.networks.acting import ActingPolicy

RAW = {"observations": False, "rewards": False}
GAMMA = 0.5


def batches_of(monkeypatch, name, env, algorithm=(), rounds=6, **keys):
    """Gives the rig, and all that its learners were given, in order. No weight changes."""
    given = []
    monkeypatch.setattr(UpdateLoop, "run", lambda loop, batches: given.append(batches))
    algorithm = {"gamma": GAMMA, "warmup_steps": 0, "updates_per_step": 0.5, **dict(algorithm)}
    rig = Rig(replay_job(name, env, algorithm, normalize=RAW, length=3, **keys))
    for _ in range(rounds):
        rig.learn()
    return rig, given


@pytest.mark.parametrize("n_step", [1, 2])
@pytest.mark.parametrize("ending", ["terminations", "truncations"])
def test_an_independent_agents_transition_runs_to_its_next_turn(monkeypatch, ending, n_step):
    keys = {"policies": "separate", "replay": {"n_step": n_step, "shards": 2}}
    _, given = batches_of(monkeypatch, "dqn", game("Relay", ending=ending), rounds=9, **keys)
    for batches, turns, pay in ((given[-2], [0, 1, 3, 4, 6, 7], 1), (given[-1], [2, 5, 7], 10)):
        allowed = set()
        for first in range(len(turns) - 1):
            for steps in range(1, n_step + 1):  # fewer at the newest rows
                path = turns[first : first + steps + 1]
                reward = sum(GAMMA**k * pay * gap for k, gap in enumerate(np.diff(path)))
                is_end = path[-1] == 7 and ending == "terminations"
                allowed.add((path[0], reward, *((0, 0) if is_end else (GAMMA ** (len(path) - 1), path[-1]))))
        later = batches.next_inputs.flat[:, 0] * (batches.discounts > 0)
        columns = batches.inputs.flat[:, 0], batches.rewards, batches.discounts, later
        found = set(map(tuple, torch.stack(columns, 1).tolist()))
        assert found <= allowed
        assert {row[0] for row in found} == set(turns[:-1])
        assert max(row[1] for row in found) == max(row[1] for row in allowed)


@pytest.mark.parametrize("with_state", [False, True])
@pytest.mark.parametrize("fate", ["terminated", "truncated", "respawns"])
def test_a_joint_step_says_who_acts_and_whose_value_counts(monkeypatch, fate, with_state):
    _, given = batches_of(monkeypatch, "maddpg", game("Squad", fate=fate, with_state=with_state))
    batch, stays = given[-1], fate == "respawns"
    time = batch.agents[0].inputs.flat[:, 0]
    assert set(time.tolist()) == {0, 1, 2, 3, 4}
    assert batch.acting.tolist() == [[1, t < 2 or stays, t > 0] for t in time]
    assert batch.next_acting.tolist() == [[1, t < 1 + (fate == "truncated") or stays, 1] for t in time]
    assert batch.team.discounts.eq(GAMMA).all()  # A truncated game is bootstrapped.
    assert batch.agents[0].next_inputs.flat[:, 0].equal(time + 1)
    assert batch.team.inputs.parts["privileged"].shape[1] == (1 if with_state else 6) + 3
    assert batch.team.next_inputs.parts["privileged"][:, 0].equal(time + 1)
    for agent, acting in zip(batch.agents, batch.acting.T > 0, strict=True):
        assert agent.rewards.equal(agent.actions.float() * acting)
        assert agent.inputs.mask[acting].equal(torch.arange(3) != time[acting, None] % 3)
        assert agent.inputs.mask.any(1).all()
    torch.testing.assert_close(batch.team.rewards, sum(agent.rewards for agent in batch.agents) / 3)
    assert batch.agents[1].discounts.equal(GAMMA * batch.next_acting[:, 1])
    assert batch.agents[1].weights.equal(((time != 2) | (fate != "truncated")).float())


def test_an_n_step_return_stops_where_an_agent_is_truncated(monkeypatch):
    _, given = batches_of(monkeypatch, "vdn", game("Squad", fate="truncated"), rounds=9, replay={"n_step": 3})
    early = (time := given[-1].agents[0].inputs.flat[:, 0]) < 2
    assert given[-1].agents[1].discounts[early].equal(GAMMA ** (2 - time[early]))
    assert given[-1].next_acting[early].all()
    assert given[-1].team.discounts[time == 2].min() == GAMMA**3


def test_a_turn_earns_what_all_are_paid_for_it_and_a_time_limit_leaves_the_next_mover_to_act(monkeypatch):
    _, given = batches_of(monkeypatch, "maddpg", game("Relay", moves=5), {"batch_size": 32})
    batch = given[-1]
    move = torch.stack([agent.inputs.flat[:, 0] for agent in batch.agents]).amax(0)
    assert set(move.tolist()) == {0, 1, 2, 3, 4}
    assert batch.acting.tolist() == [[at % 3 < 2, at % 3 == 2] for at in move]
    assert batch.next_acting.tolist() == [[at % 3 < 2, at % 3 == 2] for at in move + 1]
    for agent, pay in zip(batch.agents, (1, 10), strict=True):
        assert (set(agent.rewards.tolist()), set(agent.discounts.tolist())) == ({pay}, {GAMMA})


def test_in_a_league_a_teams_step_is_its_own_sides(monkeypatch):
    league = {"scheme": "fictitious", "self_play": 0.5}
    env = game("Relay", ending="terminations")
    _, given = batches_of(monkeypatch, "vdn", env, {"batch_size": 64}, rounds=12, league=league)
    (agent,) = given[-1].agents
    found = set(zip(agent.inputs.flat[:, 0].tolist(), agent.rewards.tolist(), agent.discounts.tolist(), strict=True))
    of_a = {(0, 1, GAMMA), (1, 2, GAMMA), (3, 1, GAMMA), (4, 2, GAMMA), (6, 1, 0)}
    assert found == of_a | {(2, 30, GAMMA), (5, 20, 0)}


@pytest.mark.parametrize(
    ("name", "env"),
    [("qmix", game("Squad", fate="respawns")), ("qmix", game("Squad")), ("vdn", game("Relay")), ("dqn", game("Squad"))],
)
def test_the_learner_unrolls_an_agents_hidden_state_as_the_actor_did(monkeypatch, name, env):
    acted, step = defaultdict(list), ActingPolicy.step

    def watched(policy, observations, memory):
        scores, after = step(policy, observations, memory)
        for seen, own in zip(observations["obs"], scores, strict=True):
            acted[tuple(seen.tolist())].append(own.max())
        return scores, after

    monkeypatch.setattr(ActingPolicy, "step", watched)
    network = {"hidden": [8], "memory": "lstm", "memory_size": 4}
    keys = {"network": network, "replay": {"sequence_length": 3, "burn_in": 2}, "policies": "separate"}
    rig, given = batches_of(monkeypatch, name, env, {"batch_size": 4}, **keys)
    model, batch = list(rig.learner._learners.values())[-1].model, given[-1]
    if name == "dqn":
        each = [(model, batch.inputs, torch.ones_like(batch.rewards))]
    else:
        each = zip(model.agents, batch.inputs, batch.acting.T, strict=True)
    for policy, inputs, acting in each:
        with torch.no_grad():
            q = policy(inputs)
        assert acting.any()
        for seen, value in zip(inputs.flat[acting > 0], q.value(q.mode())[acting > 0], strict=True):
            values = acted[tuple(seen.tolist())]
            assert values
            np.testing.assert_allclose(values, value.item(), atol=1e-5)
