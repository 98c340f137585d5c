"""Scoring a policy on episodes of its own."""

import math
from collections.abc import Callable
from contextlib import closing
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from trouper.arrays import Array
from trouper.envs.batch import EnvBatch
from trouper.envs.faults import failing_the_run
from trouper.envs.games.base import Games
from trouper.envs.source import EnvSource
from trouper.machine import use_one_thread
from trouper.randomness import GlobalGenerators, stream
from trouper.spaces import Mismatch
from trouper.weights import Weights
from trouper.workers.recording import Recorder
from trouper.workers.setup import Setup


@dataclass(frozen=True)
class Trial:
    source: EnvSource
    episodes: int
    most_envs: int
    max_length: int
    deterministic: bool
    purpose: str  # keys its streams
    opponent: str = "random"  # of a league's main player


@dataclass(frozen=True)
class Score:
    episodes: int
    mean_return: float
    std_return: float
    mean_length: float
    unfinished: int  # episodes that were ended at `max_length`
    details: dict[str, float] = field(default_factory=dict)  # where there are several agents

    def as_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "details"} | self.details


Film = Callable[[Array, float], None]


def evaluate(
    setup: Setup, trial: Trial, weights: Weights, film: Film | None = None, recorder: Recorder | None = None
) -> Score:
    """Plays one episode in each of a batch of envs, and again until there are enough.

    Taking whichever episodes end first would favour short ones. The same seed gives the same starts.
    `film` is given the first env's frames, and their rate.
    """
    spaces, policy = setup.spaces, setup.blueprint.policy(weights)
    use_one_thread()
    head = policy.head()
    waves = math.ceil(trial.episodes / trial.most_envs)
    size = trial.most_envs if trial.source.own_process else math.ceil(trial.episodes / waves)  # as the probe's is
    returns, lengths, playing = np.zeros((waves, size)), np.zeros((waves, size)), np.ones((waves, size), bool)
    playing.flat[trial.episodes :] = False
    counted, seeds = playing.copy(), stream(setup.seed, trial.purpose, "episodes")
    generator, step = stream(setup.seed, trial.purpose, "actions"), 0
    with (
        failing_the_run(trial.source.settings.name, lambda: f"evaluation, step {step}", culprit="the evaluation"),
        GlobalGenerators(setup.seed, trial.purpose).active(),
        closing(trial.source.open_for_trial(size, spaces, seeds, setup.seed)) as envs,
    ):
        for wave in range(waves):
            step, memory = 0, policy.blank_memory(size)
            envs.reset()
            envs.check()
            while playing[wave].any() and step < trial.max_length:
                if film:
                    film(*frame_of(envs))
                scores, memory = policy.step(envs.observations, memory)
                actions = head.best(scores) if trial.deterministic else head.sample(scores, head.noise(generator, size))
                step += 1
                before = deepcopy(envs.observations) if recorder else {}
                envs.check(outcome := envs.step(actions))
                if recorder:
                    recorder.add(before, actions, outcome, envs.observations, playing[wave], step == trial.max_length)
                returns[wave] += outcome.rewards * playing[wave]
                lengths[wave] += playing[wave]
                ended = outcome.terminated | outcome.truncated
                playing[wave] &= ~ended | outcome.continues
                memory[ended] = 0
    return Score(
        episodes=trial.episodes,
        mean_return=float(returns[counted].mean()),
        std_return=float(returns[counted].std()),
        mean_length=float(lengths[counted].mean()),
        unfinished=int(playing.sum()),
    )


def frame_of(envs: EnvBatch | Games) -> tuple[Array, float]:
    try:
        frame, metadata = envs.render()
    except NotImplementedError:
        frame, metadata = None, {}
    if not (isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.ndim in (2, 3) and frame.size):
        raise Mismatch(f"for a video, render() must give a uint8 array [height, width, 3], not {frame!r:.60}")
    frame = np.atleast_3d(frame)
    return frame[..., :3] if frame.shape[2] >= 3 else frame[..., [0] * 3], metadata.get("render_fps") or 30
