"""Scoring a policy on episodes of its own."""

import math
from collections.abc import Callable
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trouper.arrays import Array
from trouper.envs.batch import EnvBatch
from trouper.envs.faults import failing_the_run
from trouper.envs.games.base import Games
from trouper.envs.info_meter import InfoMeter
from trouper.envs.quirks import refuse_unforeseen
from trouper.envs.source import EnvSource
from trouper.experience import ENDINGS, SUCCESSES, add_totals, means_of
from trouper.machine import use_one_thread
from trouper.networks.policies import acting_policy
from trouper.randomness import GlobalGenerators, stream
from trouper.rollout.recording import Recorder
from trouper.rollout.setup import Setup
from trouper.spaces import Mismatch
from trouper.weights import Weights

_LARGEST_GRID, _ENLARGED_SIDE = 16, 320


@dataclass(frozen=True)
class Trial:
    source: EnvSource
    episodes: int
    most_envs: int
    max_length: int
    deterministic: bool
    purpose: str  # keys its streams
    opponent: str = "random"  # of a league's main player
    info_keys: bool | tuple[str, ...] = False


@dataclass(frozen=True)
class Score:
    """What an evaluation found. `returns` and `lengths` have an entry for each episode."""

    returns: list[float]
    lengths: list[int]
    unfinished: int  # episodes that were ended at `max_length`
    details: dict[str, float] = field(default_factory=dict)  # from `info`, and where there are several agents

    @staticmethod
    def of(returns: Array, lengths: Array, unfinished: int, details: dict[str, float]) -> "Score":
        return Score(returns.tolist(), lengths.astype(int).tolist(), unfinished, details)

    @property
    def episodes(self) -> int:
        return len(self.returns)

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        return float(np.std(self.returns))

    @property
    def mean_length(self) -> float:
        return float(np.mean(self.lengths))

    @property
    def info(self) -> dict[str, float]:
        """The mean over all steps of each number in the env's `info`, by its key, and the other `details`."""
        return {name.removeprefix("info/"): value for name, value in self.details.items()}

    def as_dict(self) -> dict[str, Any]:
        names = ("episodes", "mean_return", "std_return", "mean_length", "unfinished")
        return {name: getattr(self, name) for name in names} | self.details

    def __repr__(self) -> str:
        return f"Score({', '.join(f'{name}={value:.6g}' for name, value in self.as_dict().items())})"


Film = Callable[[Array, float], None]


def evaluate(
    setup: Setup, trial: Trial, weights: Weights, film: Film | None = None, recorder: Recorder | None = None
) -> Score:
    """Plays one episode in each of a batch of envs, and again until there are enough.

    Taking whichever episodes end first would favour short ones. The same seed gives the same starts.
    A single env is reset once for each episode, so it sees what it would in a loop of the user's own.
    `film` is given the first env's frames, and their rate.
    """
    spaces, policy = setup.spaces, acting_policy(setup.model_config, weights)
    use_one_thread()
    head = policy.head()
    waves = math.ceil(trial.episodes / trial.most_envs)
    size = trial.most_envs if trial.source.own_process else math.ceil(trial.episodes / waves)  # as the probe's is
    returns, lengths, playing = np.zeros((waves, size)), np.zeros((waves, size)), np.ones((waves, size), bool)
    playing.flat[trial.episodes :] = False
    counted, seeds = playing.copy(), stream(setup.seed, trial.purpose, "episodes")
    generator, step, meter = stream(setup.seed, trial.purpose, "actions"), 0, InfoMeter(trial.info_keys)
    with (
        failing_the_run(trial.source.settings.name, lambda: f"evaluation, step {step}", culprit="the evaluation"),
        GlobalGenerators(setup.seed, trial.purpose).active(),
        closing(trial.source.open_for_trial(size, spaces, seeds, meter, setup.seed)) as envs,
    ):
        have_reset_themselves = False
        for wave in range(waves):
            step, memory = 0, policy.blank_memory(size)
            envs.counted = playing[wave]
            if not have_reset_themselves:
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
                have_reset_themselves = bool((ended & np.logical_not(outcome.continues) & envs.live).all())
        refuse_unforeseen(envs.quirks, trial.source.known_quirks)
    unfinished = int(playing.sum())
    return Score.of(returns[counted], lengths[counted], unfinished, info_means(meter, unfinished))


def info_means(meter: InfoMeter, unfinished: int) -> dict[str, float]:
    """An episode that reached the time limit is no success."""
    add_totals(totals := meter.take(), {ENDINGS: [unfinished, 1]})
    means = means_of(totals, SUCCESSES in totals)
    return {name: mean for name, mean in means.items() if math.isfinite(mean)}


def describe_unfinished(score: Score, max_length: int) -> str:
    return (
        f"{score.unfinished} episodes were still going after {max_length:,} steps, and were scored there; "
        "evaluation.max_length=N changes that"
    )


def frame_of(envs: EnvBatch | Games) -> tuple[Array, float]:
    try:
        frame, metadata = envs.render()
    except NotImplementedError:
        frame, metadata = None, {}
    if isinstance(frame, np.ndarray) and frame.dtype.kind == "f" and ((frame >= 0) & (frame <= 1)).all():
        frame = (255 * frame).round().astype(np.uint8)
    if not (isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.ndim in (2, 3) and frame.size):
        raise Mismatch(f"for a video, render() must give a uint8 array [height, width, 3], not {frame!r:.60}")
    frame = np.atleast_3d(frame)
    if (side := max(frame.shape[:2])) <= _LARGEST_GRID:  # One pixel for each cell would be too small to watch.
        frame = frame.repeat(_ENLARGED_SIDE // side, 0).repeat(_ENLARGED_SIDE // side, 1)
    return frame[..., :3] if frame.shape[2] >= 3 else frame[..., [0] * 3], metadata.get("render_fps") or 30
