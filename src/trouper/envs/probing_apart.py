"""Probing an env in a process that then ends. A simulator such as Isaac Lab keeps its GPU memory until that happens."""

import logging
from contextlib import closing
from logging.handlers import BufferingHandler
from typing import Any

from trouper.envs.child import Child, ChildFailed
from trouper.envs.playing import Place
from trouper.envs.probe import Findings, probe
from trouper.envs.source import EnvSource
from trouper.envs.watchdog import watchdog
from trouper.errors import JobError

log = logging.getLogger(__name__)

_FOUND_OUT = ("form", "tensors", "own_process", "isolated", "has_whole_state", "agents", "known_quirks")
_MOST_WARNINGS = 1000


def probe_apart(source: EnvSource, place: Place, with_stacks: bool, seconds: float) -> Findings:
    """Does what `probe` does for an env that other processes will train on."""
    source.require_portable()
    with closing(Child()) as child:
        try:
            found: tuple[Findings, dict[str, Any], list[str]] = child.call(_probe, source, place, with_stacks, seconds)
        except ChildFailed as error:
            raise JobError(f"{source.settings.name} failed to start: {error}", ("env",)) from None
    findings, attributes, warnings = found
    vars(source).update(attributes)
    for message in warnings:
        log.warning(message)
    return findings


def _probe(
    memory: dict[str, Any], source: EnvSource, place: Place, with_stacks: bool, seconds: float
) -> tuple[Findings, dict[str, Any], list[str]]:
    logger, handler = logging.getLogger("trouper"), BufferingHandler(_MOST_WARNINGS)
    logger.addHandler(handler)
    logger.propagate = False
    with watchdog(seconds):
        findings = probe(source, place, "elsewhere", with_stacks)
    attributes = {name: getattr(source, name) for name in _FOUND_OUT}
    return findings, attributes, [record.getMessage() for record in handler.buffer]
