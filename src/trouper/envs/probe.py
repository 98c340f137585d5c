"""Trying one copy of a job's env in the runner's process, before anything else starts."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

from gymnasium.vector import AsyncVectorEnv, AutoresetMode

from trouper.agents import Agents
from trouper.envs import forms, quirks
from trouper.envs.atari import Games, is_atari
from trouper.envs.builder import BuiltEnv
from trouper.envs.child import ChildFailed
from trouper.envs.describe import as_codes
from trouper.envs.faults import refusing_the_job
from trouper.envs.forms import Form
from trouper.envs.games.tuples import has_a_part_for_each_agent
from trouper.envs.playing import Place, PlayedCopy, Trace
from trouper.envs.pools import Pool
from trouper.envs.refusals import running_normaliser
from trouper.envs.serial import SeveralRewards
from trouper.envs.source import EnvSource
from trouper.envs.stacks import find_stacks
from trouper.envs.tensor import protocol
from trouper.errors import JobError
from trouper.randomness import stream
from trouper.spaces import Leaf, Mismatch, Spaces, Stacks, random_actions

log = logging.getLogger(__name__)

Purpose = Literal["check", "here", "elsewhere", "score"]
"""Only to check the job; to train on its env, in this process or in others; or to score a policy in this one."""

_CHECKED_STEPS = _STEPS_FOR_STACKS = 200
_LEAST_STEPS, _WANTED_STEPS, _MOST_STEPS = 2, 16, 5000
_MOST_ENV_STEPS = 2**22  # of one trial, which a huge batch would otherwise make minutes long
_MOST_SECONDS = 3.0
_LARGEST_CODE = 32


@dataclass(frozen=True)
class Findings:
    place: Place
    spaces: Spaces
    stacks: Stacks
    trace: Trace
    seconds: float  # that a copy took to build and play
    refusal: str = ""  # why no new run should train on it
    global_generator: str = ""  # one that it was seen to draw from


def probe(source: EnvSource, place: Place, purpose: Purpose, with_stacks: bool) -> Findings:
    """Builds the env, and plays whole episodes with random actions. It tells `source` what kind of env it has.

    A broken protocol or space always refuses the job. An exception or a bad value in a step does so only
    when the purpose is "check": otherwise it is left for the run to report, with its shard and step.
    """
    name = source.settings.name
    with refusing_the_job(name, "load"):
        if is_atari(source.builder.maker):  # Each of its seeded resets takes a fraction of a second.
            place = place._replace(size=1)
    started = time.perf_counter()
    with refusing_the_job(name, "start"), ExitStack() as exits:
        copy = _build(source, place)
        exits.callback(copy.close)
        stacks, trace = Stacks(), Trace()
        if source.own_process and purpose in ("here", "score"):
            source.keep(copy.env, *place)
            exits.pop_all()
            return _findings(source, copy, place, stacks, trace, 0)
        if isinstance(source.builder.maker, BuiltEnv):
            copy.quirks[quirks.GIVES_MASKS] = quirks.LATE_MASK  # Where none comes, every action is legal.
            return _findings(source, copy, place, stacks, trace, 0)
        with refusing_the_job(name, "step"), _forgiving(purpose):
            try:
                _play(source, copy, place.size, purpose, trace)
            except SeveralRewards:
                if source.builder.has_tuple_agents or not has_a_part_for_each_agent(copy.env):
                    raise
                source.builder.has_tuple_agents = True
                exits.close()
                return probe(source, place, purpose, with_stacks)
        findings = _findings(source, copy, place, stacks, trace, time.perf_counter() - started)
        findings = replace(findings, global_generator=min(copy.global_generators_used(), default=""))
        with refusing_the_job(name, "step"), _forgiving(purpose), copy.active():
            if source.tensors and not source.agents and _forgets_state(copy.start(None)):
                source.has_whole_state = False
                log.warning(f"the state_dict of {name} leaves something out, so a resume will replay its actions")
            if with_stacks and not (source.own_process or source.agents):
                steps = min(_STEPS_FOR_STACKS, max(1, _MOST_ENV_STEPS // place.size))
                stacks = find_stacks(findings.spaces.inputs, copy.transitions(steps))
    return replace(findings, stacks=stacks)


def _build(source: EnvSource, place: Place) -> PlayedCopy:
    """A simulator that starts only once in a process may have done so in this one already."""
    try:
        return PlayedCopy(source, place)
    except (JobError, Mismatch):
        raise
    except Exception as error:
        if source.settings.isolated != "auto" or source.builder.is_stock:
            raise
        try:
            source.require_portable()
            source.isolated = True
            return PlayedCopy(source, place)
        except (ChildFailed, JobError, Mismatch):
            raise error from None


def _play(source: EnvSource, copy: PlayedCopy, size: int, purpose: Purpose, trace: Trace) -> None:
    """Adds to the trace until an episode has ended and there are enough steps, or until that would take too long."""
    wanted = _CHECKED_STEPS if purpose == "check" else _LEAST_STEPS if source.builder.is_stock else _WANTED_STEPS
    most, deadline = min(_MOST_STEPS, _MOST_ENV_STEPS // size), time.perf_counter() + _MOST_SECONDS
    for checksums in copy.steps():
        trace.append(checksums)
        is_enough = len(trace) >= wanted and (copy.episodes > 0 or source.builder.is_stock)
        is_late = time.perf_counter() > deadline and len(trace) >= (wanted if purpose == "check" else _LEAST_STEPS)
        if is_enough or is_late or len(trace) >= most:
            return


def _findings(
    source: EnvSource, copy: PlayedCopy, place: Place, stacks: Stacks, trace: Trace, seconds: float
) -> Findings:
    source.known_quirks = set(copy.quirks)
    if copy.agents:
        each = tuple(_as_played(source, copy, own) for own in copy.agents.spaces)
        source.agents = Agents(names=copy.agents.names, spaces=each, state=copy.agents.state)
    _warn_of_pitfalls(source, copy)
    refusals = [message for quirk, message in copy.quirks.items() if quirk != quirks.GIVES_MASKS]
    refusal = next(iter(refusals), "") or ("" if source.tensors else running_normaliser(copy.env))
    return Findings(place, _as_played(source, copy, copy.spaces), stacks, trace, seconds, refusal)


def _as_played(source: EnvSource, copy: PlayedCopy, spaces: Spaces) -> Spaces:
    """Without a mask that never came, and with what is declared as a picture but holds small integers as codes."""

    def holds_codes(leaf: Leaf) -> bool:
        is_small = 0 < copy.maxima.get(leaf.name, 0) <= _LARGEST_CODE
        return leaf.kind == "pixels" and leaf.scale == 255 and is_small and not source.builder.is_stock

    leaves = (leaf for leaf in spaces.leaves if not leaf.in_info or quirks.GIVES_MASKS in copy.quirks)
    return spaces.with_leaves(as_codes(leaf) if holds_codes(leaf) else leaf for leaf in leaves)


@contextmanager
def _forgiving(purpose: Purpose) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        if purpose == "check" or isinstance(error, Mismatch | JobError):
            raise


def _warn_of_pitfalls(source: EnvSource, copy: PlayedCopy) -> None:
    name, env = source.settings.name, copy.env
    if copy.text:
        log.warning(f"the policy won't see the text in the observations of {name}: {', '.join(copy.text)}")
    if (used := copy.global_generators_used()) and not source.tensors:
        log.warning(
            f"{name} draws from {min(used)}'s global generator, which its copies share, so a run can't be resumed "
            "exactly. Draw from self.np_random instead, or set env.isolated: true."
        )
    if source.tensors and source.form is Form.VECTOR and protocol.reset_mode(env) is None:
        log.warning(
            f"{name} declares no metadata['autoreset_mode'], and is taken to reset in the step that ends an "
            "episode. If it resets in the next, as Gymnasium's own do, declare NEXT_STEP."
        )
    is_raw = source.form is Form.SINGLE and env.observation_space.shape == (210, 160, 3)
    if is_raw and not isinstance(env, Games) and is_atari(forms.attribute(env.unwrapped, "spec")):
        log.warning(
            f"{name} gives raw screens: Atari's standard preprocessing comes with its native vector form, which "
            "rules out env.wrappers and some kwargs. List AtariPreprocessing and FrameStackObservation as wrappers."
        )
    if isinstance(env, Pool) and env.options.get("episodic_life"):
        log.warning(f"with EnvPool's episodic_life, the returns of {name} are those of single lives, not of games")
    *_, inner = forms.layers(env)
    if isinstance(inner, AsyncVectorEnv) and inner.autoreset_mode is AutoresetMode.SAME_STEP:
        log.warning(
            f"{name} is an AsyncVectorEnv in same-step mode, which loses the final observation of an env that "
            "reuses its array. Return copies, or use another mode."
        )


def _forgets_state(envs: Any) -> bool:
    return bool(envs.forgets_state(random_actions(envs.spaces, envs.observations, stream(0, "probe", "actions"))))
