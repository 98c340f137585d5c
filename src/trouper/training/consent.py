"""Which code of a run folder on this disk needs the user's consent.

A folder may be a stranger's. It may use the modules that the user has in place, and none that it has brought along.
"""

import hashlib
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import all_suffixes
from pathlib import Path

from trouper.errors import Key
from trouper.spec import reach
from trouper.spec.job import Job
from trouper.storage.run_folder import RunFolder

_COMMAND_KEY = re.compile(r"(?i)(^|_)(args|argv|cmd|code|command|expr|expression|script|shell|source|src|url)s?$")
_COMMAND_TEXT = re.compile(r"[\s(;|`]|://")


def remember_as_own(job: Job, folder: RunFolder) -> None:
    """Records that this user trained the run, so that it and its copies need no consent to open."""
    if any(reach.imports(job)) or any(reach.variables(job)) or any(reach.teachers(job)):
        with suppress(OSError, RuntimeError):  # With no home to write in, the run is judged as any other is.
            (mark := _mark(job, os.path.abspath(folder.path))).parent.mkdir(0o700, parents=True, exist_ok=True)
            mark.touch()


def _mark(job: Job, trained_in: str | None) -> Path:
    names = sorted(name for _, name in (*reach.imports(job), *reach.variables(job)))
    names += [teacher.run for _, teacher in reach.teachers(job)]
    home = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    return home / "trouper" / "own-runs" / hashlib.sha256(json.dumps([trained_in, names]).encode()).hexdigest()


class ConsentCheck:
    """Finds the modules, files and variables of a run folder's job that need the user's consent."""

    def __init__(self, job: Job, folder: RunFolder, trained_in: str | None) -> None:
        self._job, self._run, self._here = job, folder.path.resolve(), Path.cwd().resolve()
        self._is_own = False
        with suppress(OSError, RuntimeError):
            self._is_own = _mark(job, trained_in).exists()
        self._has_moved = trained_in not in (None, os.path.abspath(folder.path))

    def folders(self) -> list[str]:
        """The entries of its `module_paths` that came with the run folder."""
        return [folder for folder in self._job.module_paths if self._was_brought(folder)]

    def named(self) -> Iterator[tuple[Key, str]]:
        """Modules, paths and variables, each with its key in the job."""
        job = self._job
        yield from ((key, name) for key, name in reach.imports(job) if self._is_brought_module(name.partition(":")[0]))
        if self._is_own:
            return
        yield from reach.variables(job)
        yield from ((key, teacher.run) for key, teacher in reach.teachers(job) if teacher.trust_code)
        yield from ((key, path) for key, path in reach.paths(job) if os.path.isfile(path) and self._holds(path))
        yield from ((key, name) for key, name in reach.callables(job) if self._could_run_anything(key, name))

    def _was_brought(self, folder: str) -> bool:
        real = Path(os.path.realpath(os.path.expanduser(folder)))
        if self._holds(real):
            return True
        # An absolute path of a run that hasn't moved is where the user had the modules then.
        follows_the_run = self._has_moved or not os.path.isabs(folder) or folder.startswith(("/proc/", "/dev/"))
        is_beside_it = self._holds(self._here) or not self._here.is_relative_to(os.path.commonpath([real, self._run]))
        return follows_the_run and is_beside_it and not self._is_own and str(real) not in _python_path()

    def _is_brought_module(self, module: str) -> bool:
        for folder in (*self._job.module_paths, "."):
            stem = os.path.join(os.path.expanduser(folder), *module.split("."))
            file = next(filter(os.path.exists, (stem + suffix for suffix in (*all_suffixes(), ""))), None)
            if file and (self._holds(file) or self._was_brought(folder)):
                return True
        return False

    def _could_run_anything(self, key: Key, name: str) -> bool:
        """As `os:system` would, or a library's function that is given a command or a URL."""
        module, _, attribute = name.partition(":")
        top = module.partition(".")[0]
        folders = (*self._job.module_paths, ".", *_python_path())
        is_users = any(
            os.path.exists(os.path.join(folder, top + suffix)) for folder in folders for suffix in (".py", "")
        )
        is_standard = top in sys.stdlib_module_names and not is_users
        goes_through_standard = any(part in sys.stdlib_module_names for part in attribute.split(".")[:-1])
        if is_standard or goes_through_standard:
            return True
        section = key if "wrappers" in key or key[0] == "callbacks" else key[:1] if key[0] == "network" else key[:-1]
        arguments = ((at, text) for at, text in reach.argument_texts(self._job) if at[: len(section)] == section)
        texts = (text for at, text in arguments if any(_COMMAND_KEY.search(str(part)) for part in at))
        return not is_users and any(_COMMAND_TEXT.search(text) and not os.path.exists(text) for text in texts)

    def _holds(self, path: str | Path) -> bool:
        return any(Path(form(path)).is_relative_to(self._run) for form in (os.path.realpath, os.path.abspath))


def _python_path() -> list[str]:
    return [os.path.realpath(folder) for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
