"""Copying a built-in algorithm's source, for the user to edit."""

import keyword
import os
import sys
from importlib import resources
from importlib.machinery import PathFinder
from pathlib import Path

from trouper.algorithms.configs import ALGORITHMS
from trouper.errors import JobError
from trouper.hints import suggest
from trouper.user_code import is_installed


def fork(algorithm: str, file: Path) -> str:
    """Writes the source to a new file. Gives its `module:name`, for a job that is in the same folder."""
    if (name := algorithm.strip().lower()) not in ALGORITHMS:
        hint = suggest(name, ALGORITHMS) or "."
        raise JobError(f"no built-in algorithm is named {algorithm!r:.60}{hint} Valid: {', '.join(ALGORITHMS)}")
    _require_importable(file)
    module, _, kind = ALGORITHMS[name].implementation.partition(":")
    source = resources.files("trouper.algorithms").joinpath(f"{module.rpartition('.')[2]}.py").read_bytes()
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("xb") as out:
            out.write(source)
    except OSError as error:
        cure = "choose another name, or remove it" if os.path.lexists(file) else "choose another place"
        raise JobError(f"can't write {file}: {error.strerror}; {cure}") from None
    return f"{_module_name(file)}:{kind}"


def _module_name(file: Path) -> str:
    """A file in a folder below the working one is named through that folder, so that the name works from here."""
    path = Path(os.path.abspath(file)).with_suffix("")
    parts = path.relative_to(Path.cwd()).parts if path.is_relative_to(Path.cwd()) else ()
    return ".".join(parts) if parts and all(map(_is_free_name, parts[:-1])) else path.name


def _require_importable(file: Path) -> None:
    if file.suffix != ".py" or not file.stem.isidentifier() or keyword.iskeyword(file.stem):
        raise JobError(
            f"Python couldn't import {file.name!r:.60}; use letters, digits and underscores, as in my_ppo.py"
        )
    if not _is_free_name(file.stem):
        raise JobError(f"{file.name} would hide the module {file.stem}; choose another name, such as my_{file.name}")


def _is_free_name(name: str) -> bool:
    if not name.isidentifier() or keyword.iskeyword(name) or name in (*sys.stdlib_module_names, "trouper", "__main__"):
        return False
    found = PathFinder.find_spec(name)
    return not (found and found.origin and is_installed(found.origin))
