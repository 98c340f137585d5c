"""Gathering what a job needs from its caller, and saying how to pass what is missing."""

import pkgutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from trouper.errors import JobError, Key, dotted
from trouper.objects import Objects, is_placeholder, label_of
from trouper.spec import reach
from trouper.spec.job import Job
from trouper.user_code import UserCode

FOR_ENVS = ("env", "rollout", "evaluation", "policies", "network")
"""The sections whose code an actor runs."""


def code_of(job: Job, sections: Collection[str], more_folders: Sequence[str] = ()) -> UserCode:
    """Gives the job's folders, with the objects and the script's definitions that these of its sections name."""
    found: dict[str, Any] = {}
    missing: dict[str, Key] = {}
    for key, name in reach.from_caller(job):
        if key[0] not in sections:
            continue
        if name in job.objects:
            found[name] = job.objects[name]
        elif not is_placeholder(name):
            with suppress(AttributeError, ValueError):
                found[name] = pkgutil.resolve_name(name)
        if name not in found:
            missing.setdefault(name, key)
    if missing:
        messages = (_how_to_pass(name, key) for name, key in missing.items())
        raise JobError("\n".join(messages), next(iter(missing.values())))
    return UserCode([*job.module_paths, *more_folders], Objects(found))


def _how_to_pass(name: str, key: Key) -> str:
    if is_placeholder(name):
        problem = f"was a Python object ({label_of(name)}), which a run folder never holds"
    else:
        problem = f"is {name.partition(':')[2]}, which a script or a notebook defined and this program doesn't"
    if key[0] == "callbacks":
        return f"{dotted(key)} {problem}. Pass it again, as in trouper.resume(run, callbacks=[...]), or [] for none"
    # An override sets the whole of a list, except that of the groups of shards.
    group = 3 if key[:2] == ("rollout", "shards") else 0
    place = ".".join(map(str, (*key[:group], *takewhile(lambda part: isinstance(part, str), key[group:]))))
    return (
        f"{dotted(key)} {problem}. Pass it again from Python, as in overrides={{{place!r}: ...}}, or move it to a "
        "module and give its module:name" + ". trouper.evaluate also takes env=" * (key[0] == "env")
    )
