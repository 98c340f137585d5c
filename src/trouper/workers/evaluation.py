"""Scoring a policy on episodes of its own."""

import math
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from trouper.envs.faults import failing_the_run
from trouper.envs.source import EnvSource
from trouper.randomness import GlobalGenerators, stream
from trouper.weights import Weights
from trouper.workers.setup import Setup


@dataclass(frozen=True)
class Trial:
    source: EnvSource
    episodes: int
    most_envs: int
    max_length: int
    deterministic: bool
    purpose: str  # keys its streams


@dataclass(frozen=True)
class Score:
    episodes: int
    mean_return: float
    std_return: float
    mean_length: float
    unfinished: int  # episodes that were ended at `max_length`


def evaluate(setup: Setup, trial: Trial, weights: Weights) -> Score:
    """Plays one episode in each of a batch of envs, and again until there are enough.

    Taking whichever episodes end first would favour short ones. The same seed gives the same starts.
    """
    spaces, policy = setup.spaces, setup.policy(weights)
    head = policy.head()
    waves = math.ceil(trial.episodes / trial.most_envs)
    size = math.ceil(trial.episodes / waves)
    returns, lengths, playing = np.zeros((waves, size)), np.zeros((waves, size)), np.ones((waves, size), bool)
    playing.flat[trial.episodes :] = False
    counted = playing.copy()
    generator, step = stream(setup.seed, trial.purpose, "actions"), 0
    with (
        failing_the_run(trial.source.settings.name, lambda: f"evaluation, step {step}"),
        GlobalGenerators(setup.seed, trial.purpose).active(),
        closing(trial.source.open(size, spaces, stream(setup.seed, trial.purpose, "episodes"))) as envs,
    ):
        for wave in range(waves):
            step = 0
            envs.reset()
            envs.check()
            while playing[wave].any() and step < trial.max_length:
                scores = policy.scores(envs.observations)
                actions = head.best(scores) if trial.deterministic else head.sample(scores, head.noise(generator, size))
                step += 1
                outcome = envs.step(spaces.action.to_env(actions))
                envs.check(outcome)
                returns[wave] += outcome.rewards * playing[wave]
                lengths[wave] += playing[wave]
                playing[wave] &= ~(outcome.terminated | outcome.truncated)
    return Score(
        episodes=trial.episodes,
        mean_return=float(returns[counted].mean()),
        std_return=float(returns[counted].std()),
        mean_length=float(lengths[counted].mean()),
        unfinished=int(playing.sum()),
    )
