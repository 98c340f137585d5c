"""The replay's rows on disk: files that are written once, named by their checksums, and shared by checkpoints."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from safetensors import numpy as safetensors

from trouper.arrays import Tree
from trouper.storage.files import link_or_copy, read_bytes, replace_file, sync


class Segments:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, rows: Tree) -> str:
        content = safetensors.save(rows)
        name = hashlib.sha256(content).hexdigest()
        self._folder.mkdir(parents=True, exist_ok=True)
        replace_file(self._path(name), content)
        sync(self._folder)
        return name

    def take(self, other: "Segments", name: str) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._path(name).unlink(missing_ok=True)
        link_or_copy(other._path(name), self._path(name))
        sync(self._path(name))
        sync(self._folder)

    def check(self, name: str) -> None:
        """Raises `Damaged`, as `read` does."""
        read_bytes(self._path(name), name)

    def read(self, name: str) -> Tree:
        return safetensors.load(read_bytes(self._path(name), name))

    def keep_only(self, names: Iterable[str]) -> None:
        kept = set(map(self._path, names))
        for path in {*self._folder.glob("*.safetensors"), *self._folder.glob(".*.part")} - kept:
            path.unlink()

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.safetensors"
