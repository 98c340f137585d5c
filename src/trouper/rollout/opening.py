"""Building a shard's envs, and bringing them to where a snapshot left them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import TypeVar

from trouper.arrays import State
from trouper.envs.batch import Rebuild, ShardBatch
from trouper.envs.calls import PastCall
from trouper.envs.games.base import Games
from trouper.envs.replaying import ATTEMPTS
from trouper.envs.source import EnvSource
from trouper.randomness import GlobalGenerators, differing

Envs = TypeVar("Envs", ShardBatch, Games)


def started(build: Callable[[], Envs], start: Callable[[Envs], None], generators: GlobalGenerators) -> Envs:
    with generators.active(), ExitStack() as exits:
        exits.callback(_close, envs := build())
        start(envs)
        exits.pop_all()
    return envs


def rebuilt(
    build: Callable[[], Envs],
    saved: State,
    generators: GlobalGenerators,
    saved_generators: State,
    source: EnvSource,
    calls: Sequence[PastCall],
) -> tuple[Envs, Rebuild]:
    """An attempt in which an env raises may have spoiled its state, so the next has new envs."""
    fresh = generators.state()
    for attempts_left in reversed(range(ATTEMPTS)):
        generators.load(fresh)
        with ExitStack() as exits:
            with generators.active():
                exits.callback(_close, envs := build())
            before = generators.state()
            with generators.active():
                rebuild = envs.restore(saved, calls)
            if not (rebuild.raised and attempts_left):
                exits.pop_all()
                break
    after = generators.state()
    generators.load(saved_generators)
    # What an env drew may not show in its observations yet, so a matching checksum isn't enough.
    if (drawn := differing(before, after) & differing(after, saved_generators)) and not source.tensors:
        rebuild = rebuild._replace(reason=describe_draws(drawn))
    return envs, rebuild


def global_draws(source: EnvSource, first: State, generators: GlobalGenerators) -> str:
    """Gives the reason why a rebuild would be inexact, if envs have drawn from global generators since `first`."""
    drawn = differing(first, generators.state())
    return describe_draws(drawn) if drawn and not source.tensors else ""


def describe_draws(drawn: set[str]) -> str:
    return f"the env draws from {min(drawn)}'s global generator rather than its own np_random"


def _close(envs: ShardBatch | Games) -> None:
    """They may hold ports. A broken env may fail to close, which must not hide what broke it."""
    with suppress(Exception):
        envs.close()
