"""Trying a job's env before anything else starts."""

import logging
from collections.abc import Iterator
from contextlib import closing
from copy import deepcopy
from typing import Any
from zlib import crc32

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from trouper.envs.adapters import adapt
from trouper.envs.atari import Games, is_atari
from trouper.envs.batch import EnvBatch, Outcome, unpack_reset
from trouper.envs.describe import describe, narrowed
from trouper.envs.faults import refusing_the_job
from trouper.envs.pools import Pool
from trouper.envs.serial import SerialBatch
from trouper.envs.source import EnvSource
from trouper.envs.stacks import Step, find_stacks
from trouper.envs.vector import AnyVectorEnv
from trouper.randomness import GlobalGenerators, stream
from trouper.spaces import MASK, Mismatch, Spaces, Stacks

log = logging.getLogger(__name__)

AnyEnv = gymnasium.Env[Any, Any] | AnyVectorEnv

_STEPS_FOR_STACKS = 200
_OUR_NORMALISERS = {"NormalizeObservation": "normalize.observations", "NormalizeReward": "normalize.rewards"}


def probe(source: EnvSource, size: int, steps: int, strict: bool, with_stacks: bool) -> tuple[Spaces, Stacks]:
    """Builds the env, takes the same random steps twice, and gives its spaces and, if asked, its frame stacks.

    A broken protocol or space always refuses the job. An exception or a bad value in a step does so only
    when `strict`: otherwise it is left for the run to report, with its shard and step.
    """
    name = source.settings.name
    with refusing_the_job(name, "load"):
        size = 1 if is_atari(source.maker) else size  # Each of its seeded resets takes a fraction of a second.
    with GlobalGenerators(0, "probe").active(), refusing_the_job(name, "start"), closing(source.make(size)) as env:
        spaces, stacks = _describe(env), Stacks()
        if source.settings.action_bounds:
            spaces = narrowed(spaces, *source.settings.action_bounds)
        _warn_of_pitfalls(name, env)
        envs = _start(env, spaces)
        with refusing_the_job(name, "step"):
            try:
                if _trace(envs, steps) != _trace(_start(env, spaces), steps):
                    log.warning(
                        f"{name} gave different results for the same seeds and actions, so a run may not repeat "
                        "and can't be resumed exactly. Call super().reset(seed=seed), draw only from "
                        "self.np_random, and keep no state between episodes."
                    )
                if with_stacks:
                    stacks = find_stacks(spaces.inputs, _steps(env, spaces))
            except (Exception, SystemExit) as error:
                if strict or isinstance(error, Mismatch):
                    raise
    return spaces, stacks


def _describe(env: AnyEnv) -> Spaces:
    _, info = unpack_reset(env.reset(seed=0))
    if isinstance(env, VectorEnv):
        return describe(env.single_observation_space, env.single_action_space, info)
    return describe(env.observation_space, env.action_space, info)


def _warn_of_pitfalls(name: str, env: Any) -> None:
    if not isinstance(env, Games) and is_atari(env.unwrapped.spec) and env.observation_space.shape == (210, 160, 3):
        log.warning(
            f"{name} gives raw screens: Atari's standard preprocessing comes with its native vector form, which "
            "rules out env.wrappers and some kwargs. List AtariPreprocessing and FrameStackObservation as wrappers."
        )
    if isinstance(env, Pool) and env.options.get("episodic_life"):
        log.warning(f"with EnvPool's episodic_life, the returns of {name} are those of single lives, not of games")
    while env is not env.unwrapped:
        if key := _OUR_NORMALISERS.get(type(env).__name__):
            log.warning(
                f"{name} is wrapped in {type(env).__name__}, whose statistics are not shared between envs or saved "
                f"with the policy. Remove it, and set {key}: true."
            )
        env = env.env
    if isinstance(env, AsyncVectorEnv) and env.autoreset_mode is AutoresetMode.SAME_STEP:
        log.warning(
            f"{name} is an AsyncVectorEnv in same-step mode, which loses the final observation of an env that "
            "reuses its array. Return copies, or use another mode."
        )


def _start(env: AnyEnv, spaces: Spaces) -> EnvBatch:
    seeds = stream(0, "probe", "episodes")
    envs = adapt(env, spaces, seeds, None) if isinstance(env, VectorEnv) else SerialBatch([env], spaces, seeds, None)
    envs.reset()
    return envs


def _random_steps(envs: EnvBatch, steps: int) -> Iterator[Outcome]:
    action, generator = envs.spaces.action, stream(0, "probe", "actions")
    envs.check()
    for _ in range(steps):
        draws = generator.uniform(-1, 1, (envs.size, action.size))
        *choices, dimensions = np.split(draws, np.cumsum(action.sizes, dtype=int), 1)
        if MASK in envs.observations:
            draws[:, : sum(action.sizes)][~envs.observations[MASK]] = -2
        envs.check(outcome := envs.step(np.column_stack([*(options.argmax(1) for options in choices), dimensions])))
        yield outcome


def _trace(envs: EnvBatch, steps: int) -> int:
    """A checksum of what random actions lead to."""
    checksum = 0
    for outcome in _random_steps(envs, steps):
        for array in (*envs.observations.values(), outcome.rewards, outcome.terminated, outcome.truncated):
            checksum = crc32(array.data, checksum)
    return checksum


def _steps(env: AnyEnv, spaces: Spaces) -> Iterator[Step]:
    envs = _start(env, spaces)
    before, live = deepcopy((envs.observations, envs.live))
    for outcome in _random_steps(envs, _STEPS_FOR_STACKS):
        after = {name: values[live] for name, values in envs.observations.items()}
        yield (
            {name: values[live] for name, values in before.items()},
            after,
            (outcome.terminated | outcome.truncated)[live],
        )
        before, live = deepcopy((envs.observations, envs.live))
