"""Optional dependencies."""

import importlib
from types import ModuleType

from trouper.errors import JobError, Key


def import_extra(module: str, extra: str, needed_by: str, key: Key = ()) -> ModuleType:
    """Imports a module of one of this package's extras, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        message = f'{needed_by} needs {error.name}, which is not installed; run: pip install "trouper[{extra}]"'
        raise JobError(message, key) from None
