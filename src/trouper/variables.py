"""`${env:NAME}` in the arguments of the user's code, which stands for an environment variable's value.

The job keeps the name. The value is read only where the arguments are used, so it is never stored.
"""

import copy
import os
import re
from typing import Any

from trouper.errors import JobError

_REFERENCE = re.compile(r"\$\{env:([A-Za-z_]\w*)}", re.ASCII)


def reference(name: str) -> str:
    return f"${{env:{name}}}"


def is_reference(text: str) -> bool:
    return bool(_REFERENCE.fullmatch(text))


def named_in(data: Any) -> list[str]:
    if isinstance(data, dict | list | tuple):
        return [name for inner in (data.values() if isinstance(data, dict) else data) for name in named_in(inner)]
    return _REFERENCE.findall(data) if isinstance(data, str) else []


def value_of(name: str) -> str:
    if name not in os.environ:
        raise JobError(f"the job names the environment variable {name}, which is not set; set it")
    return os.environ[name]


def filled_in(data: Any) -> Any:
    """A fresh copy, so that code which changes its arguments changes no other's."""
    if isinstance(data, dict):
        return {name: filled_in(inner) for name, inner in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(map(filled_in, data))
    return _REFERENCE.sub(lambda found: value_of(found[1]), data) if isinstance(data, str) else copy.deepcopy(data)
