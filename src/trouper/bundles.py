"""A folder of the user's modules as a zip archive, which goes with a submitted job."""

import io
import os
import zipfile
import zlib
from pathlib import Path

from trouper.errors import JobError

MOST_BYTES, MOST_UNPACKED_BYTES, MOST_FILES = 8 * 2**20, 64 * 2**20, 2000
_SKIPPED_FOLDERS = ("__pycache__", "node_modules")
_SKIPPED_IF_THEY_HOLD = ("pyvenv.cfg", "conda-meta", "events.jsonl")  # environments and run folders
_LIMITS = (
    f"code may have {MOST_FILES:,} files, of {MOST_UNPACKED_BYTES // 2**20} MiB in all and {MOST_BYTES // 2**20} MiB "
    "when zipped; give --code a folder with only the job's modules, and install the rest on the cluster"
)


def stays_inside(name: str) -> bool:
    """Whether a path with forward slashes names something below the folder that it starts from."""
    return "\\" not in name and "\0" not in name and not {"", ".", ".."} & set(name.split("/"))


def pack(folder: str | os.PathLike[str]) -> bytes:
    """The same files give the same bytes. Hidden files, which may be secrets, stay behind."""
    if not (root := Path(folder).expanduser()).is_dir():
        raise JobError(f"--code takes a folder, and {folder} is none")
    paths = []
    for home, inner, names in os.walk(root):
        inner[:] = sorted(name for name in inner if not _is_skipped(Path(home, name)))
        paths += [path for name in sorted(names) if not name.startswith(".") and (path := Path(home, name)).is_file()]
        if len(paths) > MOST_FILES:
            break
    if not paths:
        raise JobError(f"{folder} holds no files; give --code the folder of the job's modules")
    if len(paths) > MOST_FILES or sum(path.stat().st_size for path in paths) > MOST_UNPACKED_BYTES:
        raise JobError(f"{folder} is too large: {_LIMITS}")
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for path in paths:
            (entry := zipfile.ZipInfo(path.relative_to(root).as_posix())).external_attr = 0o100644 << 16
            try:
                archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
            except (OSError, UnicodeError) as error:
                raise JobError(f"--code can't take {str(path)!r}: {error}") from None
    if content.tell() > MOST_BYTES:
        raise JobError(f"{folder} is too large: {_LIMITS}")
    return content.getvalue()


def _is_skipped(folder: Path) -> bool:
    marked = any(os.path.exists(folder / name) for name in _SKIPPED_IF_THEY_HOLD)
    return marked or folder.name.startswith(".") or folder.name in _SKIPPED_FOLDERS


def unpack(content: bytes, folder: Path) -> None:
    """Refuses an archive that is damaged or too large, or that would write anywhere else."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            entries = archive.infolist()
            size = sum(entry.file_size for entry in entries)  # No more than this is ever read.
            if len(content) > MOST_BYTES or len(entries) > MOST_FILES or size > MOST_UNPACKED_BYTES:
                raise JobError(f"the code is too large: {_LIMITS}")
            for entry in entries:
                if not stays_inside(entry.filename.removesuffix("/")):
                    raise JobError(f"the code's file {entry.filename!r:.80} lies outside its folder; remove it")
                if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise JobError("the code's files must be stored or deflated; zip it again")
            folder.mkdir()
            archive.extractall(folder)
    except JobError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
        raise JobError(f"the code can't be unpacked ({error}); send a zip archive, as `submit --code` does") from None
