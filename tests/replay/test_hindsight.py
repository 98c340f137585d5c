"""Hindsight replay, on an env whose observations say which episode and step they are of."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from rig import Rig, replay_job, train

import trouper
from trouper.api.training import check
from trouper.replay.shard import ReplayShard


class Ladder(gym.Env):
    """Its achieved goal is 100 x the episode's name plus the step. An episode ends at step 7, or fails at step 2."""

    observation_space = spaces.Dict({key: spaces.Box(0, 1e9, (1,), float) for key in ("achieved_goal", "desired_goal")})
    action_space = spaces.Discrete(2)

    def __init__(self, ends_at_goal):
        self.ends_at_goal = ends_at_goal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = 100 * self.np_random.integers(10**6)
        self.goal = self.at + (4, 50, 50)[self.at // 100 % 3]
        return self.observation(), {}

    def observation(self):
        return {"achieved_goal": np.array([self.at], float), "desired_goal": np.array([self.goal], float)}

    def step(self, action):
        self.at += 1
        reward = self.compute_reward([self.at], [self.goal], {}) - 0.25  # with a cost that no goal changes
        is_over = (self.ends_at_goal and self.at == self.goal) or has_failed(self.at)
        return self.observation(), reward, bool(is_over), self.at % 100 == 7, {}

    def compute_reward(self, achieved, desired, info):
        return 10.0 if achieved[0] == desired[0] else 0.0


def has_failed(at):
    return (at // 100 % 3 == 1) & (at % 100 == 2)


@pytest.mark.parametrize("ends_at_goal", [False, True])
@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_a_step_gets_a_goal_of_its_own_episode_with_that_goals_reward_and_ending(strategy, ends_at_goal):
    replay = {"hindsight": {"strategy": strategy, "goals": 3}, "capacity": 130}
    rig = Rig(replay_job("dqn", {"factory": Ladder, "kwargs": {"ends_at_goal": ends_at_goal}}, replay=replay, length=5))
    shard, last = ReplayShard(rig.plan.replay_shards[0]), {}
    assert not rig.plan.batches_goals
    for _ in range(15):
        for fragment in rig.collect():
            shard.add(None, fragment)
            for seen in (fragment.observations, fragment.final_observations):
                for at in seen["obs.achieved_goal"].ravel():
                    last[at // 100] = max(at, last.get(at // 100, 0))
    found = shard.draw(0, 8000, shard.stats()).transitions
    now, goal = (found.observations[f"obs.{key}_goal"][:, 0] for key in ("achieved", "desired"))
    final = np.array([last[at // 100] for at in now])
    is_new = np.isin(now // 100 % 3, (1, 2)) & (goal % 100 != 50)

    assert (goal // 100 == now // 100).all()
    assert is_new.sum() / np.isin(now // 100 % 3, (1, 2)).sum() == pytest.approx(0.75, abs=0.03)
    np.testing.assert_array_equal(found.rewards, 10 * (goal == now + 1) - 0.25)
    np.testing.assert_array_equal(found.discounts == 0, has_failed(now + 1) | (ends_at_goal & (goal == now + 1)))
    goes_on = found.discounts > 0
    assert (found.next_observations["obs.achieved_goal"][goes_on, 0] == now[goes_on] + 1).all()
    assert (found.next_observations["obs.desired_goal"][goes_on, 0] == goal[goes_on]).all()
    whole = is_new & (final % 100 == 7) & (now % 100 == 3)
    assert set(goal[whole] % 100) == {"future": {4, 5, 6, 7}, "final": {7}, "episode": {*range(1, 8)}}[strategy]
    assert (goal[is_new] <= final[is_new]).all()


def test_with_a_dense_reward_a_step_ends_within_the_radius_of_its_new_goal():
    class Near(Ladder):
        def step(self, action):
            observation, reward, _, truncated, info = super().step(action)
            return observation, reward, bool(abs(self.at - self.goal) <= 1), truncated, info

        def compute_reward(self, achieved, desired, info):
            return -abs(achieved[0] - desired[0])

    rig = Rig(replay_job("dqn", lambda: Near(False), replay={"hindsight": {"strategy": "episode"}}, length=40))
    shard = ReplayShard(rig.plan.replay_shards[0])
    shard.add(None, *rig.collect())
    found = shard.draw(0, 2000, shard.stats()).transitions
    np.testing.assert_array_equal(found.discounts == 0, found.rewards >= -1.25)


def test_an_env_whose_reward_needs_its_info_is_refused():
    class Informed(Ladder):
        def compute_reward(self, achieved, desired, info):
            return info["crashed"]

        def step(self, action):
            return self.observation(), 0.0, True, False, {}

    with pytest.raises(trouper.JobError, match=r"(?s)compute_reward\(achieved_goal, desired_goal, \{}\).*crashed"):
        check(replay_job("dqn", lambda: Informed(True), replay={"hindsight": True}))


def test_a_goal_that_never_changes_is_standardised_as_the_achieved_ones_are():
    env = {"id": "PointMaze_UMaze-v3", "kwargs": {"maze_map": [[1] * 4, [1, "r", "g", 1], [1] * 4]}}
    train(replay_job("sac", env, replay={"hindsight": True}, steps=64))
    arrays = trouper.load_policy("run").saved.weights.unpack()
    np.testing.assert_allclose(*(arrays[f"observation_moments.{leaf}.variance"] for leaf in (0, 1)))
