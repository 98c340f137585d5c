"""Finding the user's code: in the folders that a job names, or among the objects that came with it."""

import functools
import importlib
import os
import pkgutil
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from trouper.arrays import mapped
from trouper.errors import JobError, Key
from trouper.hints import suggest
from trouper.objects import Objects, is_placeholder
from trouper.randomness import GlobalGenerators
from trouper.variables import filled_in

_searched: set[Path] = set()  # for every job that this process has loaded


class UserCode:
    """A job's folders and objects. It can be sent to a worker, which then searches where the runner did."""

    def __init__(self, folders: Sequence[str], objects: Objects | None = None) -> None:
        self._folders, self.objects = list(folders), objects or Objects()
        self._fallback_folders = [os.path.abspath(folder) for folder in sys.path]

    @contextmanager
    def importing(self, module: str) -> Iterator[None]:
        _search_first([os.path.abspath(folder) for folder in self._folders], module)
        sys.path += [folder for folder in self._fallback_folders if folder not in sys.path]
        # What a module draws at random as it loads must be the same in every process.
        with GlobalGenerators(0, "import").active():
            yield

    def module(self, name: str, key: Key) -> ModuleType:
        """`key` is where the job names it."""
        try:
            with self.importing(name):
                return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            nearby = [module.name for module in pkgutil.iter_modules(self._folders)]
            raise JobError(
                f"no module {name!r} is in {', '.join(self._folders)} or on PYTHONPATH"
                + suggest(name.removesuffix(".py"), nearby),
                key,
            ) from None

    def find(self, name: str, key: Key) -> Callable[..., Any]:
        """Gives the class or function that `module:name` or a placeholder stands for."""
        found: Callable[..., Any] = self.object(name) if name in self.objects else self._imported(name, key)
        if not callable(found):
            raise JobError(f"{name} must be a class or a function", key)
        return found

    def object(self, name: str) -> Any:
        with self.importing(""):  # It may refer to the user's modules.
            return self.objects[name]

    def arguments(self, data: Any) -> Any:
        """Gives a fresh copy of a job's arguments, with the values of the variables and objects that they name."""
        return filled_in(mapped(lambda part: self.object(part) if is_placeholder(part) else part, data))

    def _imported(self, name: str, key: Key) -> Any:
        home, _, attribute = name.partition(":")
        module = self.module(home, key)
        try:
            return pkgutil.resolve_name(name)
        except (AttributeError, ValueError):
            hint = suggest(attribute, (known for known in dir(module) if not known.startswith("_")))
            raise JobError(f"{home} has no {attribute!r}{hint}", key) from None


def is_users(module: str | None) -> bool:
    """Whether a loaded module is the user's own, as opposed to Python's, Trouper's or an installed library's."""
    file = getattr(sys.modules.get(module or ""), "__dict__", {}).get("__file__")
    return module == "__main__" or (isinstance(file, str) and os.path.isabs(file) and not is_installed(file))


def is_third_party(module: str | None) -> bool:
    """Whether a module is the user's, installed or not, or a library other than those that Trouper computes with."""
    package = (module or "builtins").partition(".")[0]
    return package not in sys.stdlib_module_names and package not in ("numpy", "pydantic", "torch", "trouper")


@functools.cache
def is_installed(file: str) -> bool:
    """Whether a file belongs to Python, to Trouper or to an installed library."""
    path, homes = Path(file), (Path(sysconfig.get_path("stdlib")), Path(__file__).parent)
    return bool({"site-packages", "dist-packages"} & set(path.parts)) or any(map(path.is_relative_to, homes))


def _search_first(folders: Sequence[str], module: str) -> None:
    """Makes `module`, and what it imports, come from `folders` as it would in a new process.

    An earlier job's modules of the same names are forgotten. Otherwise this process would train that job's
    env, while new actors trained this one's.
    """
    sys.path[:] = [*folders, *(folder for folder in sys.path if folder not in folders)]
    importlib.invalidate_caches()
    top = module.partition(".")[0]
    for name in {top, *(found.name for found in pkgutil.iter_modules(folders))} & sys.modules.keys() - {"__main__"}:
        if (home := _other_home(name, folders)) and (name == top or home in _searched):
            for stale in [known for known in sys.modules if known.partition(".")[0] == name]:
                del sys.modules[stale]
    _searched.update(map(Path, folders))


def _other_home(name: str, folders: Sequence[str]) -> Path | None:
    """Gives the folder that a loaded module came from, if these folders hold another of its name."""
    if not (spec := PathFinder.find_spec(name, folders)):
        return None
    # A folder with no __init__.py has no file, so its modules say where it is.
    members = (own for key, own in list(sys.modules.items()) if key.startswith(f"{name}."))
    loaded = next((own for own in (sys.modules[name], *members) if getattr(own, "__file__", None)), None)
    if not (loaded and loaded.__file__) or (not spec.origin and is_installed(loaded.__file__)):
        return None
    home = Path(loaded.__file__).parents[loaded.__name__.count(".") + hasattr(loaded, "__path__")]
    if spec.origin:
        return None if Path(spec.origin).resolve() == Path(loaded.__file__).resolve() else home
    places = [Path(place).resolve() for place in spec.submodule_search_locations or ()]
    return None if any(Path(loaded.__file__).resolve().is_relative_to(place) for place in places) else home
