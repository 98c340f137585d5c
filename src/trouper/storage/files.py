"""Writes that a crash can't leave half done."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trouper.errors import JobError


class Damaged(Exception):
    """A stored file is missing, or isn't what was written."""


def read_bytes(path: Path, sha256: str | None = None) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise Damaged(f"{path.name}: {error.strerror}") from None
    if sha256 and hashlib.sha256(content).hexdigest() != sha256:
        raise Damaged(f"{path.name} fails its checksum")
    return content


def write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def sync(path: Path) -> None:
    """Waits until a file's contents, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_file(path: Path, content: str | bytes) -> None:
    draft = path.with_name(f".{path.name}.part")
    try:
        write_durably(draft, content.encode() if isinstance(content, str) else content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path, option: str) -> Iterator[Path]:
    """A draft to write, which becomes the user's file at `path` only if the block succeeds."""
    path = path.expanduser().absolute()
    draft = path.parent / f".{os.getpid()}.part"
    try:
        if path.is_dir():
            raise JobError(f"{option} takes a file, and {path} is a folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()
        yield draft
        draft.replace(path)
    except OSError as error:
        raise JobError(f"can't write {path}: {error.strerror}; give {option} another file") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def append_row(path: Path, row: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(row, allow_nan=False) + "\n")


def replace_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    replace_file(path, "".join(json.dumps(row) + "\n" for row in rows))


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """The whole rows of a JSON Lines file. A crash may have torn the last."""
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict):
            yield row
