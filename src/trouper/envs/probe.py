"""Trying a job's env before anything else starts."""

import logging
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from trouper.envs.batch import EnvBatch, unpack_reset
from trouper.envs.describe import describe
from trouper.envs.faults import refusing_the_job
from trouper.envs.serial import SerialBatch
from trouper.envs.source import EnvSource
from trouper.envs.vector import AnyVectorEnv, adapt
from trouper.randomness import GlobalGenerators, stream
from trouper.spaces import MASK, Choices, Mismatch, Spaces

log = logging.getLogger(__name__)


def probe(source: EnvSource, size: int, steps: int, strict: bool) -> Spaces:
    """Builds the env, takes random steps, and gives its spaces.

    A broken protocol or space always refuses the job. An exception or a bad value in a step does so only
    when `strict`: otherwise it is left for the run to report, with its shard and step.
    """
    name = source.settings.name
    with refusing_the_job(name, "load"):
        _ = source.maker
    with GlobalGenerators(0, "probe").active(), refusing_the_job(name, "start"), closing(source.make(size)) as env:
        envs = _adapt(env)
        envs.reset()
        with refusing_the_job(name, "step"):
            try:
                _step_at_random(envs, steps)
                if problem := envs.restore(envs.snapshot()).reason:
                    log.warning(
                        f"{name} can't be resumed exactly: {problem}. Call super().reset(seed=seed), draw only "
                        "from self.np_random, and keep no state between episodes."
                    )
            except (Exception, SystemExit) as error:
                if strict or isinstance(error, Mismatch):
                    raise
    return envs.spaces


def _adapt(env: gymnasium.Env[Any, Any] | AnyVectorEnv) -> EnvBatch:
    _, info = unpack_reset(env.reset(seed=0))
    seeds = stream(0, "probe", "episodes")
    if isinstance(env, VectorEnv):
        return adapt(env, describe(env.single_observation_space, env.single_action_space, info), seeds, None)
    return SerialBatch([env], describe(env.observation_space, env.action_space, info), seeds, None)


def _step_at_random(envs: EnvBatch, steps: int) -> None:
    action, generator = envs.spaces.action, stream(0, "probe", "actions")
    envs.check()
    for _ in range(steps):
        draws = generator.uniform(-1, 1, (envs.size, action.size))
        if isinstance(action, Choices):
            draws = np.where(envs.observations.get(MASK, True), draws, -2).argmax(1)
        envs.check(envs.step(action.to_env(draws)))
