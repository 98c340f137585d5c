"""Trying a job's env before anything else starts."""

from contextlib import closing

import numpy as np
from gymnasium.vector import VectorEnv

from trouper.envs.batch import unpack_reset
from trouper.envs.describe import describe
from trouper.envs.faults import refusing_the_job
from trouper.envs.serial import SerialBatch
from trouper.envs.source import EnvSource
from trouper.envs.vector import adapt
from trouper.randomness import GlobalGenerators, stream
from trouper.spaces import MASK, Choices, Mismatch, Spaces


def probe(source: EnvSource, size: int, steps: int, strict: bool) -> Spaces:
    """Builds the env, takes random steps, and gives its spaces.

    A broken protocol or space always refuses the job. An exception or a bad value in a step does so only
    when `strict`: otherwise it is left for the run to report, with its shard and step.
    """
    name = source.settings.name
    with refusing_the_job(name, "load"):
        _ = source.maker
    with GlobalGenerators(0, "probe").active(), refusing_the_job(name, "start"), closing(source.make(size)) as env:
        _, info = unpack_reset(env.reset(seed=0))
        generator = stream(0, "probe")
        if isinstance(env, VectorEnv):
            spaces = describe(env.single_observation_space, env.single_action_space, info)
            envs = adapt(env, spaces, generator, None)
        else:
            spaces = describe(env.observation_space, env.action_space, info)
            envs = SerialBatch([env], spaces, generator, None)
        envs.reset()
        with refusing_the_job(name, "step"):
            try:
                for _step in range(steps):
                    envs.check()
                    draws = generator.uniform(-1, 1, (envs.size, spaces.action.size))
                    if isinstance(spaces.action, Choices):
                        draws = np.where(envs.observations.get(MASK, True), draws, -2).argmax(1)
                    envs.check(envs.step(spaces.action.to_env(draws)))
            except (Exception, SystemExit) as error:
                if strict or isinstance(error, Mismatch):
                    raise
    return spaces
