"""Trying a job's env before anything else starts."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial, reduce
from typing import Any, Literal, cast
from zlib import crc32

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from trouper.agents import Agents
from trouper.arrays import is_tensor, mapped
from trouper.envs.adapters import adapt
from trouper.envs.atari import Games, is_atari
from trouper.envs.batch import EnvBatch, Outcome, unpack_reset
from trouper.envs.describe import describe, limited
from trouper.envs.faults import refusing_the_job
from trouper.envs.games import zoo
from trouper.envs.games.base import Hall
from trouper.envs.pools import Pool
from trouper.envs.serial import SerialBatch
from trouper.envs.source import EnvSource
from trouper.envs.stacks import Step, find_stacks
from trouper.envs.tensor import protocol
from trouper.randomness import stream
from trouper.spaces import Mismatch, Spaces, Stacks, random_actions

log = logging.getLogger(__name__)

Findings = tuple[Spaces, Stacks]
Purpose = Literal["check", "here", "elsewhere"]
"""Only to check the job, or to use its env next: in this process, or in others."""

_CHECKED_STEPS = _STEPS_FOR_STACKS = 200
_MOST_ENV_STEPS = 2**22  # of one such trial, which a huge batch would otherwise make minutes long
_HOW_TO_SEED = "Call super().reset(seed=seed), draw only from self.np_random"
_OUR_NORMALISERS = {"NormalizeObservation": "normalize.observations", "NormalizeReward": "normalize.rewards"}


def probe(source: EnvSource, size: int, seed: int, shard: int, purpose: Purpose, with_stacks: bool) -> Findings:
    """Builds the env as for this shard, and takes the same random steps twice. It tells `source` what kind it is.

    A broken protocol or space always refuses the job. An exception or a bad value in a step does so only
    when the purpose is "check": otherwise it is left for the run to report, with its shard and step.
    """
    name = source.settings.name
    with refusing_the_job(name, "load"):
        size = 1 if is_atari(source.maker) else size  # Each of its seeded resets takes a fraction of a second.
    with source.building(seed, shard), refusing_the_job(name, "start"), ExitStack() as exits:
        env = source.make(size)
        exits.callback(protocol.close, env)
        if agents := _find_agents(source, env):
            each = tuple(limited(own, source.settings) for own in agents.spaces)
            source.agents = Agents(names=agents.names, spaces=each, state=agents.state)
            return _try_games(source, env, size if source.tensors else 1, purpose)
        spaces, stacks = limited(_describe(source, env), source.settings), Stacks()
        if source.tensors and isinstance(env, VectorEnv) and protocol.reset_mode(env) is None:
            log.warning(
                f"{name} declares no metadata['autoreset_mode'], and is taken to reset in the step that ends an "
                "episode. If it resets in the next, as Gymnasium's own do, declare NEXT_STEP."
            )
        if purpose == "here" and source.own_process:
            source.keep(env, size, seed, shard)
            exits.pop_all()
            return spaces, stacks
        if not source.tensors:
            _warn_of_pitfalls(name, env)
        start, steps = partial(_start, source, env, spaces), _CHECKED_STEPS if purpose == "check" else 1
        envs = start()
        with refusing_the_job(name, "step"), _forgiving(purpose):
            if _trace(envs, steps) != _trace(start(), steps):
                advice = "Draw only from torch's global generator" if source.tensors else _HOW_TO_SEED
                log.warning(
                    f"{name} gave different results for the same seeds and actions, so a run may not repeat "
                    f"and can't be resumed exactly. {advice}, and keep no state between episodes."
                )
            if source.tensors and _forgets_state(start()):
                source.has_whole_state = False
                log.warning(f"the state_dict of {name} leaves something out, so a resume will replay its actions")
            if with_stacks and not source.own_process:
                stacks = find_stacks(spaces.inputs, _steps(start()))
    return spaces, stacks


def _find_agents(source: EnvSource, env: Any) -> Agents | None:
    if zoo.is_zoo_env(env):
        return zoo.describe_agents(env)
    if source.settings.source == "openspiel":
        return cast(Agents, env.describe_agents())
    if not source.batched or protocol.attribute(env, "possible_agents") is None:
        return None
    from trouper.envs.games.tensors import describe_agents

    source.tensors = True
    return describe_agents(env)


def _try_games(source: EnvSource, env: Any, size: int, purpose: Purpose) -> Findings:
    agents = source.agents
    assert agents

    def trace() -> int:
        games = source.as_games(env, Hall(size, agents, True, stream(0, "probe", "episodes")))
        generator, checksum, kinds = stream(0, "probe", "actions"), 0, np.tile(agents.kinds, size)
        games.start(np.arange(size))
        for _ in range(_CHECKED_STEPS if purpose == "check" else 2):
            actions = games.blank_actions()
            for kind in actions:
                if len(lanes := np.flatnonzero(games.acting.ravel() & (kinds == kind))):
                    actions[kind][lanes] = random_actions(
                        agents.spaces[kind], seen := games.view(lanes, False), generator
                    )
                    checksum = reduce(lambda total, values: crc32(values.data, total), seen.values(), checksum)
            games.check(turn := games.step(actions))
            if turn.over.any():
                games.start(np.flatnonzero(turn.over))
        return checksum

    with refusing_the_job(name := source.settings.name, "step"), _forgiving(purpose):
        if trace() != trace():
            log.warning(
                f"{name} gave different results for the same seeds and actions, so a run may not repeat and can't be "
                "resumed exactly. Draw only from a generator that reset(seed=) seeds."
            )
    return agents.spaces[0], Stacks()


@contextmanager
def _forgiving(purpose: Purpose) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        if purpose == "check" or isinstance(error, Mismatch):
            raise


def _describe(source: EnvSource, env: Any) -> Spaces:
    if not (source.batched or isinstance(env, VectorEnv)):
        return describe(env.observation_space, env.action_space, unpack_reset(env.reset(seed=0))[1])
    observations, info = protocol.reset(env, 0)
    kinds: list[bool] = []
    mapped(lambda value: kinds.append(is_tensor(value)), observations)
    source.tensors = any(kinds) or not isinstance(env, VectorEnv)
    source.own_process = source.tensors and protocol.needs_own_process(env)
    seen, done = (protocol.attribute(env, f"single_{each}_space") for each in ("observation", "action"))
    return describe(seen, done, info)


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


def _start(source: EnvSource, env: Any, spaces: Spaces) -> EnvBatch:
    seeds = stream(0, "probe", "episodes")
    envs: EnvBatch
    if source.tensors:
        from trouper.envs.tensor.host_batch import HostBatch

        envs = HostBatch(env, spaces, seeds, source.device.open())
    else:
        envs = (
            adapt(env, spaces, seeds, None) if isinstance(env, VectorEnv) else SerialBatch([env], spaces, seeds, None)
        )
    envs.reset()
    return envs


def _forgets_state(envs: Any) -> bool:
    return bool(envs.forgets_state(random_actions(envs.spaces, envs.observations, stream(0, "probe", "actions"))))


def _random_steps(envs: EnvBatch, steps: int) -> Iterator[Outcome]:
    generator = stream(0, "probe", "actions")
    envs.check()
    for _ in range(min(steps, max(1, _MOST_ENV_STEPS // len(envs.live)))):
        envs.check(outcome := envs.step(random_actions(envs.spaces, envs.observations, generator)))
        yield outcome


def _trace(envs: EnvBatch, steps: int) -> int:
    """A checksum of what random actions lead to."""
    checksum = 0
    for outcome in _random_steps(envs, steps):
        for array in (*envs.observations.values(), outcome.rewards, outcome.terminated, outcome.truncated):
            checksum = crc32(array.data, checksum)
    return checksum


def _steps(envs: EnvBatch) -> Iterator[Step]:
    before, live = deepcopy((envs.observations, envs.live))
    for outcome in _random_steps(envs, _STEPS_FOR_STACKS):
        after = {name: values[live] for name, values in envs.observations.items()}
        yield (
            {name: values[live] for name, values in before.items()},
            after,
            (outcome.terminated | outcome.truncated)[live],
        )
        before, live = deepcopy((envs.observations, envs.live))
