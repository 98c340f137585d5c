"""Importing the user's modules from the folders that a job names."""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path

_searched: set[Path] = set()  # for every job that this process has loaded


def search_first(folders: Sequence[str], module: str) -> None:
    """Makes `module`, and what it imports, come from `folders` as it would in a new process.

    An earlier job's modules of the same names are forgotten. Otherwise this process would train that job's
    env, while new actors trained this one's.
    """
    sys.path[:] = [*folders, *(folder for folder in sys.path if folder not in folders)]
    importlib.invalidate_caches()
    for name in {found.name for found in pkgutil.iter_modules(folders)} & sys.modules.keys() - {"__main__"}:
        spec, loaded = PathFinder.find_spec(name, folders), getattr(sys.modules[name], "__file__", None)
        if not (spec and spec.origin and loaded) or Path(spec.origin).resolve() == Path(loaded).resolve():
            continue
        home = Path(loaded).parents[1 if hasattr(sys.modules[name], "__path__") else 0]
        if name == module.partition(".")[0] or home in _searched:
            for stale in [known for known in sys.modules if known.partition(".")[0] == name]:
                del sys.modules[stale]
    _searched.update(map(Path, folders))
