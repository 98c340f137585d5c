"""The Python objects of a job that was given in code, such as a lambda or an array, which job.yaml can't hold.

The job has a placeholder for each, as in `${object:lambda at env.factory}`. The objects travel beside it to the
workers, and are never stored.
"""

import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import cloudpickle

from trouper.errors import JobError

_PLACEHOLDER = re.compile(r"\$\{object:(\w+) at (.+)}", re.DOTALL)


def placeholder(value: Any, key: str) -> str:
    """Gives the text that stands for an object at a dotted key of the job."""
    return f"${{object:{short_name(value)} at {key}}}"


def short_name(value: Any) -> str:
    """Gives the name of a class or a function, or else that of the value's class."""
    while isinstance(value, partial):
        value = value.func
    name = getattr(value if callable(value) else None, "__name__", type(value).__name__)
    return re.sub(r"\W", "", name) or "object"


def is_placeholder(value: Any) -> bool:
    return isinstance(value, str) and bool(_PLACEHOLDER.fullmatch(value))


def is_from_caller(value: Any) -> bool:
    """Whether it names something that only the calling program has: an object, or a definition of its script."""
    return is_placeholder(value) or (isinstance(value, str) and value.startswith("__main__:"))


def label_of(name: str) -> str:
    """Gives a placeholder's short name, such as `lambda`, or the name that a script gave. Any other stays."""
    found = _PLACEHOLDER.fullmatch(name)
    return found[1] if found else name.removeprefix("__main__:")


class Objects:
    """Objects by their names in a job. A worker unpickles only those that it asks for."""

    def __init__(self, objects: Mapping[str, Any] | None = None) -> None:
        self._objects = dict(objects or {})
        self._pickles: dict[str, bytes] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._objects or name in self._pickles

    def __getitem__(self, name: str) -> Any:
        if name not in self._objects:
            self._objects[name] = cloudpickle.loads(self._pickles[name])
        return self._objects[name]

    def __eq__(self, other: object) -> bool:
        """Jobs are compared by their text, and arrays have no equality."""
        return isinstance(other, Objects)

    def __getstate__(self) -> dict[str, Any]:
        self.require_portable()
        return {"_objects": {}, "_pickles": self._pickles}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Objects":
        return self

    def as_dict(self) -> dict[str, Any]:
        return {name: self[name] for name in (*self._objects, *self._pickles)}

    def only(self, names: Iterable[str]) -> "Objects":
        return Objects({name: self[name] for name in names if name in self})

    def require_portable(self) -> None:
        """Each is pickled once, so that every worker gets it as it was then."""
        for name in self._objects.keys() - self._pickles.keys():
            try:
                self._pickles[name] = cloudpickle.dumps(self._objects[name])
            except Exception as error:
                raise JobError(
                    f"{name} can't be sent to another process ({error}); keep that out of it and of the variables "
                    "that it uses, or set resources.actors to 0"
                ) from None
