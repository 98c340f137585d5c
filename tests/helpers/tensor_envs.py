"""Tensor envs as users write them."""

import os

import gymnasium
import numpy as np
import torch
from gymnasium import spaces


class Counter:
    """Observes 0, 1, 2 and so on, earns 1 a step, and overwrites the tensors that it has given."""

    def __init__(self, num_envs, device, mode="SAME_STEP", finals=True, length=3, ending="truncated", **options):
        self.num_envs, self.device, self.mode, self.finals = num_envs, device, mode, finals
        self.length, self.ending, self.options = length, ending, options
        self.metadata = {"autoreset_mode": mode, "own_process": False}
        self.single_observation_space, self.single_action_space = spaces.Box(0, 99, (1,)), spaces.Discrete(2)
        self.count, self.steps = torch.zeros(num_envs, 1, device=device), 0
        self.rewards = torch.ones(num_envs, device=device)

    def reset(self, seed=None, options=None):
        self.count.masked_fill_(options["reset_mask"][:, None] if options else self.count > -1, 0)
        return self.observe(), {}

    def observe(self):
        return self.count * 0 if self.options.get("constant") else self.count

    def step(self, actions):
        self.steps += 1
        self.count.add_(1).masked_fill_(self.count > self.length, 0)
        ended = self.count[:, 0] == self.length
        info = {"final_obs": self.observe().clone()} if self.finals and self.mode == "SAME_STEP" else {}
        info["count"] = self.count[:, 0].clone()
        if self.mode == "SAME_STEP":
            self.count.masked_fill_(ended[:, None], 0)
        results = {"observation": self.observe(), "reward": self.rewards, "final": info.get("final_obs")}
        if self.steps == self.options.get("bad_at"):
            results[self.options["bad"]][1] = torch.nan
        flags = (ended, ended & False) if self.ending == "terminated" else (ended & False, ended)
        return results["observation"], results["reward"], *flags, info


class Lab(gymnasium.Env):
    """Isaac Lab's shape: groups, unbounded actions, `extras["log"]`, no final observation, and one to a process."""

    built = 0

    def __init__(self, num_envs, device="cpu", only_once=False):
        Lab.built += 1
        if only_once and Lab.built > 1:
            raise RuntimeError("Simulation context already exists")
        self.num_envs, self.device, self.extras = num_envs, device, {}
        line = spaces.Box(-np.inf, np.inf, (2,))
        self.single_observation_space, self.single_action_space = spaces.Dict(policy=line, critic=line), line
        self.observation_space = self.action_space = None
        self.masses = 1 + torch.rand(num_envs, 1, device=device) / 10
        self.places, self.ages = torch.zeros(num_envs, 2, device=device), torch.zeros(num_envs, device=device)

    def reset(self, seed=None, env_ids=None, options=None):
        torch.manual_seed(seed)
        self.places.uniform_(-1, 1), self.ages.zero_()
        return self.observe(), self.extras

    def observe(self):
        return {"policy": self.places, "critic": torch.cat([self.masses, self.ages[:, None]], 1)}

    def step(self, actions):
        self.places += 0.3 * actions.clamp_(-1, 1) / self.masses
        rewards, time_outs = -self.places.norm(dim=1), self.ages.add_(1) >= 10
        if len(ids := time_outs.nonzero()[:, 0]):
            self.extras["log"] = {
                "Episode_Reward/distance": -rewards[ids].mean(),
                "Episode_Termination/time_out": len(ids),
            }
            self.places[ids], self.ages[ids] = torch.empty_like(self.places[ids]).uniform_(-1, 1), self.ages[ids] * 0
        return self.observe(), rewards, time_outs & False, time_outs, self.extras


def lab(num_envs, device, **kwargs):
    """As `gym.make` gives it: inside a wrapper that passes on few attributes."""
    return gymnasium.wrappers.OrderEnforcing(Lab(num_envs, device, **kwargs))


class Arcade:
    """A picture, a category and a mask, with nested actions or Discrete ones. An illegal action costs 100."""

    capturable = True
    metadata = {"own_process": False, "final_obs": False}

    def __init__(self, num_envs, device, nested=False):
        self.num_envs, self.device, self.nested = num_envs, device, nested
        seen = {"screen": spaces.Box(0, 255, (6, 6, 1), np.uint8), "level": spaces.Discrete(3, start=1)}
        self.single_observation_space = spaces.Dict(**seen, action_mask=spaces.MultiBinary(3))
        move = spaces.Discrete(3, start=-1)
        self.single_action_space = spaces.Dict(move=move, aim=spaces.Box(0, 5, (2,))) if nested else move
        self.levels = torch.zeros(num_envs, dtype=torch.int64, device=device)

    def reset(self, seed=None):
        return self.observe(), {}

    def observe(self):
        self.levels.random_(1, 4)
        screen = torch.randint(256, (self.num_envs, 6, 6, 1), dtype=torch.uint8, device=self.device)
        legal = torch.arange(1, 4, device=self.device) != self.levels[:, None]
        return {"screen": screen, "level": self.levels, "action_mask": legal}

    def step(self, actions):
        moves = actions["move"] if self.nested else actions
        rewards = -100.0 * (moves + 2 == self.levels) + (actions["aim"].sum(1) if self.nested else moves)
        chances = torch.rand(self.num_envs, device=self.device)
        return self.observe(), rewards, chances < 0.1, chances > 0.8, {}

    def state_dict(self):
        return {"levels": self.levels}

    def load_state_dict(self, state):
        self.levels.copy_(state["levels"])


class Peeking(Counter):
    """It claims that it can be captured, and reads a value on the host."""

    capturable = True

    def step(self, actions):
        self.seen = actions.sum().item()
        return super().step(actions)


def vector(num_envs):
    """A Gymnasium vector env that takes and gives tensors."""

    class InTorch(gymnasium.vector.VectorWrapper):
        def reset(self, seed=None, options=None):
            return torch.tensor(self.env.reset(seed=seed)[0]), {}

        def step(self, actions):
            return *map(torch.tensor, self.env.step(actions.numpy())[:4]), {}

    return InTorch(gymnasium.make_vec("CartPole-v1", num_envs))


def broken(num_envs, fault):
    env = Counter(num_envs, "cpu")
    step = env.step
    changes = {
        "arrays": lambda o, *rest: (o.numpy(), *rest),
        "shape": lambda o, *rest: (o.repeat(1, 2), *rest),
        "rewards": lambda o, r, *rest: (o, 1.0, *rest),
        "four": lambda *all: all[:4],
        "finals": lambda *all: (*all[:4], {}),
    }
    env.step = lambda actions: changes.get(fault, lambda *all: all)(*step(actions))
    env.metadata["final_obs"] = True
    if fault == "dtype":
        env.single_observation_space = spaces.Box(0, 9, (1,), np.uint8)
    if fault == "space":
        del env.single_action_space
    return env


def brax_as_created(num_envs):
    from brax import envs

    return envs.create("fast", episode_length=5, batch_size=num_envs)


class Forgetful(Counter):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def undeclared(num_envs):
    env = vector(num_envs)
    env.metadata = {}
    return env


def too_large_to_evaluate(num_envs):
    if num_envs == 1:
        raise MemoryError("no room for a second simulator")
    return Counter(num_envs, "cpu")


class Broad:
    """Wide observations, with final ones, and episodes that end at random."""

    capturable = True
    metadata = {"own_process": False}

    def __init__(self, num_envs, device, width):
        self.num_envs, self.shape, self.device = num_envs, (num_envs, width), device
        self.single_observation_space, self.single_action_space = spaces.Box(0, 9, (width,)), spaces.Discrete(2)

    def reset(self, seed=None):
        return torch.rand(self.shape, device=self.device), {}

    def step(self, actions):
        reached, ended = self.reset()[0], torch.rand(self.num_envs, device=self.device) < 0.03
        return reached * ~ended[:, None], actions * reached[:, 0], ended & False, ended, {"final_obs": reached}


class AgingLab(Lab):
    """It has Isaac Lab's counters, and notes each process that builds it."""

    def __init__(self, num_envs, device, staggered=True, each=False):
        super().__init__(num_envs, device)
        self.max_episode_length = torch.full((num_envs,), 10) if each else 10
        self.ages = self.episode_length_buf = self.ages.long()
        self.metadata = {"stagger_episodes": staggered}
        with open("builders", "a") as file:
            print(os.getpid(), file=file)


class Mirror:
    """The symmetry of `Lab`, whose task is the same with either axis turned round."""

    SIGNS = ([-1.0, 1.0], [1.0, -1.0], [-1.0, -1.0])

    def observations(self, observations):
        return [observations | {"policy": image} for image in self.actions(observations["policy"])]

    def actions(self, actions):
        return [torch.stack([x * actions[:, 0], y * actions[:, 1]], 1) for x, y in self.SIGNS]
