"""Exporting names that load on first use, so that `trouper --help` and each worker import only what they need."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def exported_lazily(package: str, names: dict[str, list[str]]) -> Callable[[str], Any]:
    """Gives a package's `__getattr__`. `names` has those of each module, by its path below `trouper`."""
    homes = {name: module for module, own in names.items() for name in own}

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"trouper.{homes[name]}"), name)

    return find
