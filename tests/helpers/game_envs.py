"""Multi-agent envs and scripts as users write them."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Relay(AECEnv):
    """Turns go a, a, b, and so on. Each sees the number of the move, and every move pays a 1 and b 10."""

    metadata = {}
    possible_agents = ["a", "b"]

    def __init__(self, moves=7, ending="truncations", vary=False):
        super().__init__()
        self.moves, self.ending, self.vary = moves, ending, vary

    def observation_space(self, agent):
        return spaces.Box(0, 99, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return np.array([self.move], np.float32)

    def reset(self, seed=None, options=None):
        self.agents, self.move, self.agent_selection = ["a", "b"], 0, "a"
        self.last_move = self.moves + (int(np.random.default_rng(seed).integers(9)) if self.vary else 0)
        self.rewards, self._cumulative_rewards = ({"a": 0, "b": 0} for _ in range(2))
        self.terminations, self.truncations = ({"a": False, "b": False} for _ in range(2))
        self.infos = {"a": {}, "b": {}}

    def step(self, action):
        if self.terminations[agent := self.agent_selection] or self.truncations[agent]:
            return self._was_dead_step(action)
        self._cumulative_rewards[agent], self.rewards, self.move = 0, {"a": 1, "b": 10}, self.move + 1
        self._accumulate_rewards()
        if self.move == self.last_move:
            setattr(self, self.ending, {"a": True, "b": True})
        self.agent_selection = "aab"[self.move % 3]
        return None


class Crowd(ParallelEnv):
    """Two runners, of whom one leaves at step 2, and a pilot with other spaces, who joins at step 1. All end at 4."""

    metadata = {}
    possible_agents = ["runner_0", "runner_1", "pilot"]

    def __init__(self, with_state=False, fault=None):
        self.fault = fault
        if with_state:
            self.state_space = spaces.Box(0, 9, (2,))

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,)) if agent == "pilot" else spaces.Discrete(5)

    def action_space(self, agent):
        return spaces.Box(0, 4, (1,)) if agent == "pilot" else spaces.Discrete(3, start=1)

    def state(self):
        return np.array([self.time, 7], np.float32)

    def observe(self, agents):
        return {agent: np.full(2, self.time, np.float32) if agent == "pilot" else self.time for agent in agents}

    def reset(self, seed=None, options=None):
        self.agents, self.time = ["runner_0", "runner_1"], 0
        return self.observe(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        self.time += 1
        present = self.agents + ["pilot"] * (self.time == 1)
        rewards = {agent: float(np.sum(actions.get(agent, 0))) for agent in present}
        rewards |= {"pilot": np.nan} if self.fault == "reward" and self.time == 3 else {}
        terminated = {agent: agent == "runner_1" and self.time == 2 for agent in present}
        self.agents = [agent for agent in present if not terminated[agent] and self.time < 4]
        return (
            self.observe(present),
            rewards,
            terminated,
            dict.fromkeys(present, self.time == 4),
            {a: {} for a in present},
        )


class Secret(ParallelEnv):
    """Each is paid the number that only the other sees."""

    metadata = {}
    possible_agents = ["x", "y"]

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = ["x", "y"]
        self.seen = dict(zip("xy", np.random.default_rng(seed).uniform(-1, 1, (2, 1)).astype(np.float32), strict=True))
        return self.seen, {}

    def step(self, actions):
        self.agents = []
        return self.seen, {"x": self.seen["y"][0], "y": self.seen["x"][0]}, {"x": True, "y": True}, {}, {}


class Hands(ParallelEnv):
    """Rock, paper, scissors. From the step `masked_from` on, the second may only show rock, and says so in its info."""

    metadata = {}

    def __init__(self, names=("p", "q"), masked_from=9):
        self.possible_agents, self.masked_from = list(names), masked_from

    def observation_space(self, agent):
        return spaces.Discrete(1)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def look(self):
        first, second = self.possible_agents
        info = {"action_mask": np.int8([1, 0, 0])} if self.time >= self.masked_from else {}
        return {first: 0, second: 0}, {first: {}, second: info}

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return self.look()

    def step(self, actions):
        first, second = self.possible_agents
        assert self.time < self.masked_from or actions[second] == 0
        reward, self.time = [0, 1, -1][(actions[first] - actions[second]) % 3], self.time + 1
        self.agents, (seen, infos) = self.agents * (self.time < 2), self.look()
        return seen, {first: reward, second: -reward}, dict.fromkeys(seen, self.time == 2), {}, infos


def always(obs, action):
    return action


def last_legal(obs, mask, agent, rng):
    assert (obs["action_mask"] == mask).all()
    assert (obs["observation"].shape, agent) == ((3, 3, 2), "player_2")
    return np.flatnonzero(mask)[-1]


class Squad(ParallelEnv):
    """Each sees the time and a random number, and is paid its action. Action `time % 3` is illegal.

    In the first of each side's agents, nothing else happens. The second ends at time 2, as `fate` says. The third joins
    at time 1. The game is cut off at 5.
    """

    metadata = {}

    def __init__(self, fate="terminated", sides=("red",), with_state=False):
        self.possible_agents, self.fate = [f"{side}_{i}" for side in sides for i in range(3)], fate
        if with_state:
            self.state_space = spaces.Box(0, 9, (1,))

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def state(self):
        return np.float32([self.time])

    def look(self, agents):
        seen = {agent: np.float32([self.time, self.generator.random()]) for agent in agents}
        return seen, {agent: {"action_mask": np.int8(np.arange(3) != self.time % 3)} for agent in agents}

    def reset(self, seed=None, options=None):
        self.agents = [agent for agent in self.possible_agents if not agent.endswith("2")]
        self.time, self.generator = 0, np.random.default_rng(seed)
        return self.look(self.agents)

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert self.time % 3 not in actions.values()
        self.time += 1
        listed = self.possible_agents if self.time == 1 else self.agents
        ends = {agent: agent.endswith("1") and self.time == 2 for agent in listed}
        terminated = {agent: ends[agent] and self.fate != "truncated" for agent in listed}
        truncated = {agent: self.time == 5 or (ends[agent] and self.fate == "truncated") for agent in listed}
        self.agents = [own for own in listed if self.time < 5 and (self.fate == "respawns" or not ends[own])]
        seen, infos = self.look(listed)
        return seen, {agent: float(actions.get(agent, 0)) for agent in listed}, terminated, truncated, infos
