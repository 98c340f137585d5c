"""Turning a job that a Python caller gave into plain data, and the objects that it can't hold."""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel

from trouper.errors import JobError, Key, dotted
from trouper.objects import placeholder
from trouper.spec.syntax import MOST_DEPTH

_ENV = r"(evaluation\.|rollout\.shards(\[\d+])?\.)?env"
_NAMED = r"(\[\d+])?(\.name|\.factory)?"  # an item of a list of code, which may stand alone
_NAMES_CODE = re.compile(
    rf"{_ENV}\.factory|{_ENV}\.wrappers{_NAMED}|algorithm(\.name)?|callbacks{_NAMED}"
    r"|network\.(encoder|memory|head|((actor|critic)\.)?body)|policies\..*\.scripted|evaluation\.opponent"
)
_IS_AN_ARGUMENT = re.compile(r"[._]kwargs[.\[]|(wrappers|callbacks)(\[\d+])?\.[^.]+\.|^algorithm\.")


def plain(value: Any, key: Key, objects: dict[str, Any]) -> Any:
    """Gives a private copy that job.yaml can hold. What it puts a placeholder for goes into `objects`."""
    if len(key) > MOST_DEPTH:
        raise JobError(f"{dotted(key[:3])} is nested more than {MOST_DEPTH} levels deep")
    if value is None or type(value) in (str, int, float, bool):
        return value
    place = dotted(key)
    is_an_argument = bool(_IS_AN_ARGUMENT.search(place))
    if isinstance(value, BaseModel) and (not is_an_argument or type(value).__module__.startswith("trouper.")):
        value = {name: given for name, given in value if name in value.model_fields_set or name == "name"}
    elif isinstance(value, np.generic):
        return plain(value.item(), key, objects)
    elif isinstance(value, os.PathLike):
        return os.fspath(value)
    elif isinstance(value, np.ndarray) and not is_an_argument:
        value = value.tolist()
    if _is_a_container(value, is_an_argument):
        return _contents(value, key, objects)
    if re.fullmatch(_ENV, place):
        return {"factory": plain(value, (*key, "factory"), objects)}
    names_code = bool(_NAMES_CODE.fullmatch(place))
    if names_code and (name := _importable_name(value)):
        return name
    if place.endswith("env.factory") and not callable(value):
        raise JobError(
            f"{place.removesuffix('.factory')} is a {type(value).__name__}, and a run builds many copies of its env; "
            "pass a class or a function that makes one, as in lambda: gymnasium.make(ID)"
        )
    if not (names_code or is_an_argument):
        raise JobError(f"{place} can't be a {type(value).__name__}; give a number, text, a list or a dict")
    objects[name := placeholder(value, place)] = value
    return name


def _is_a_container(value: Any, is_an_argument: bool) -> bool:
    """An argument such as a Dict space or a named tuple must reach the user's code as what it is."""
    return type(value) in (dict, list, tuple) if is_an_argument else isinstance(value, Mapping | list | tuple)


def _contents(value: Any, key: Key, objects: dict[str, Any]) -> Any:
    if isinstance(value, Mapping):
        return {plain(name, key, objects): plain(inner, (*key, name), objects) for name, inner in value.items()}
    items = [plain(inner, (*key, i), objects) for i, inner in enumerate(value)]
    return items if isinstance(value, list) else tuple(items)


def _importable_name(value: Any) -> str | None:
    """Gives `module:name` for a class or a function at the top level of a module or of the script."""
    module, name = getattr(value, "__module__", ""), getattr(value, "__name__", "")
    return f"{module}:{name}" if callable(value) and getattr(sys.modules.get(module), name, None) is value else None
