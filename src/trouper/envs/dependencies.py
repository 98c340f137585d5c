"""The code that an env is made of, found by reading its source, so that every process finds the same."""

import ast
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from trouper.user_code import is_installed

_ENTRY_POINT = re.compile(r"([A-Za-z_][\w.]*):[A-Za-z_]\w*")
_NATIVE_FORMATS = (".xml", ".urdf", ".sdf", ".mjcf", ".h5", ".hdf5", ".parquet", ".feather", ".nc", ".safetensors")
SET_WORDS = {"set", "frozenset", "hash"}


@dataclass
class Dependencies:
    files: dict[str, Path] = field(default_factory=dict)  # of the user's modules, by their names
    digests: dict[str, str] = field(default_factory=dict)  # of those, and of what the user's script defines
    libraries: set[str] = field(default_factory=set)
    data: set[str] = field(default_factory=set)  # files that the code names, and that native code would open unseen
    uses_sets: bool = False  # whose order differs between processes

    def key(self) -> list[tuple[str, str]]:
        return [(str(self.files.get(name)), digest) for name, digest in sorted(self.digests.items())]


def source_digest(source: bytes) -> str:
    return xxh3_64_hexdigest(source.replace(b"\r\n", b"\n"))


def find_dependencies(names: Iterable[str]) -> Dependencies:
    """It takes names as `module:name`, or as a module alone."""
    found, waiting, seen = Dependencies(), list(names), set[str]()
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        module, _, attribute = name.partition(":")
        waiting += [module.rpartition(".")[0]] * ("." in module)
        if not (file := _file_of(module)):
            continue
        if is_installed(str(file)):
            found.libraries |= {module.partition(".")[0]} - sys.stdlib_module_names
            continue
        with suppress(OSError, SyntaxError, ValueError):
            tree = ast.parse(source := file.read_bytes())
            used = _used_by(attribute.partition(".")[0], tree)
            if module != "__main__":
                found.files[module], found.digests[module] = file, source_digest(source)
            elif behind := _behind(attribute, tree):  # The rest of a script trains or resumes, and may change.
                found.digests[name] = source_digest("".join(map(ast.dump, behind)).encode())
            found.uses_sets |= any(_builds_a_set(node) for statement in used for node in ast.walk(statement))
            found.data |= set(_native_files(used, file.parent))
            waiting += _imports(used, module if file.name == "__init__.py" else module.rpartition(".")[0])
    return found


def _file_of(module: str) -> Path | None:
    """It imports nothing. Compiled modules count too."""
    if module == "__main__":
        file = getattr(sys.modules[module], "__file__", None)
    else:
        file = spec.origin if (spec := _spec_of(module)) and spec.has_location else None
    return Path(file).absolute() if file else None


def _spec_of(module: str) -> ModuleSpec | None:
    parent = module.rpartition(".")[0]
    with suppress(ImportError, ValueError, KeyError):
        if module in sys.modules or not parent:
            return importlib.util.find_spec(module)
        if (outer := _spec_of(parent)) and outer.submodule_search_locations:
            return PathFinder.find_spec(module, outer.submodule_search_locations)
    return None


def _used_by(name: str, tree: ast.Module) -> list[ast.stmt]:
    """A module's statements, without the classes and functions that this one of them doesn't lead to."""
    definitions = {node.name: node for node in tree.body if isinstance(node, ast.ClassDef | ast.FunctionDef)}
    if name not in definitions:
        return tree.body
    others = [node for node in tree.body if not isinstance(node, ast.ClassDef | ast.FunctionDef)]
    waiting: list[ast.stmt] = [definitions.pop(name), *(node for node in others if not isinstance(node, ast.If))]
    while waiting:
        words = {node.id for node in ast.walk(waiting.pop()) if isinstance(node, ast.Name)}
        waiting += [definitions.pop(word) for word in words & definitions.keys()]
    return [node for node in tree.body if node not in definitions.values()]


def _behind(name: str, tree: ast.Module) -> list[ast.stmt]:
    """The definitions and assignments at the top of a module that a name leads to."""
    found: list[ast.stmt] = []
    wanted = {name.partition(".")[0]}
    while more := [node for node in tree.body if node not in found and wanted & _bound_by(node)]:
        found += more
        wanted |= {node.id for statement in more for node in ast.walk(statement) if isinstance(node, ast.Name)}
    return found


def _bound_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return {statement.name}
    nodes = ast.walk(statement) if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign) else ()
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _builds_a_set(node: ast.AST) -> bool:
    return isinstance(node, ast.Set | ast.SetComp) or (isinstance(node, ast.Name) and node.id in SET_WORDS)


def _texts(statements: list[ast.stmt]) -> Iterator[str]:
    nodes = (node for statement in statements for node in ast.walk(statement))
    return (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))


def _native_files(statements: list[ast.stmt], folder: Path) -> Iterator[str]:
    for text in _texts(statements):
        if text.lower().endswith(_NATIVE_FORMATS):
            yield from filter(os.path.isfile, (os.path.join(folder, text), os.path.abspath(text)))


def _imports(statements: list[ast.stmt], package: str) -> Iterator[str]:
    yield from (text for text in _texts(statements) if _ENTRY_POINT.fullmatch(text))
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                # What it names may be a module, or else a class or function of this one.
                yield from (f"{module}{joint}{alias.name}" for alias in node.names for joint in ".:")
