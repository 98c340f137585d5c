"""What a run's result depends on besides its job: versions, the user's code and data, and the kind of CPU."""

import os
import platform
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from itertools import islice
from pathlib import Path

from xxhash import xxh3_64

from trouper.arrays import State
from trouper.envs.dependencies import Dependencies, source_digest
from trouper.envs.examination import Verdict
from trouper.envs.playing import Trace
from trouper.user_code import is_installed

_ALWAYS = ("trouper", "numpy", "torch", "gymnasium", "llvmlite")
_SIMULATORS = ("mujoco", "dm_control", "ale_py", "Box2D", "envpool", "pettingzoo", "pyspiel", "jax", "brax", "vmas")
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/lib/", "/usr/share/", "/run/")
_CODE_SUFFIXES = (".py", ".pyc", ".so", ".pth")
_LOG_SUFFIXES = ("", ".log", ".jsonl", ".lock", ".pid")  # A file that has one counts only if it was seen to be read.
_MOST_FILES, _MOST_BYTES = 2000, 2**30  # of one folder
_PIECE_BYTES, _MOST_PIECES = 2**20, 512


@dataclass
class Provenance:
    versions: dict[str, str]
    code: dict[str, str] = field(default_factory=dict)  # a hash for each module
    data: dict[str, str] = field(default_factory=dict)  # and for each file
    episodes: dict[str, str] = field(default_factory=dict)  # and for what each env gave the probe
    cpu: str | None = None  # of the learner and the actors, once one has started

    def changes_since(self, before: State | None) -> list[str]:
        """Each is a reason why a run that goes on from there is not exact."""
        if before is None:
            return ["the checkpoint is from a release that saved neither its envs' state nor what they depended on"]
        old = Provenance(**before)
        reasons = [
            f"{name} went from version {version} to {self.versions[name]}"
            for name, version in old.versions.items()
            if self.versions.get(name, version) != version
        ]
        for name in _changed(old.code, self.code):
            reasons.append(f"{name} has changed" if "kwargs" in name else f"the code of {name} has changed")
        reasons += [f"the data in {name} has changed" for name in _changed(old.data, self.data)]
        played = (name for name, digest in old.episodes.items() if self.episodes.get(name, digest) != digest)
        return reasons or [f"{name} gives other episodes than it did" for name in played]


class Inputs:
    """Gathers a `Provenance`, and remembers the files behind it."""

    def __init__(self, folders: Iterable[str]) -> None:
        self._folders = [Path(folder).absolute() for folder in folders]
        self._files: dict[str, str] = {}  # by their names in the provenance
        self.provenance = Provenance({"Python": ".".join(platform.python_version_tuple()[:2])})
        self._add_versions([*_ALWAYS, *(name for name in _SIMULATORS if name in sys.modules)])

    def add_code(self, code: Dependencies) -> None:
        self._add_versions(sorted(code.libraries))
        self.provenance.code |= code.digests
        self._files |= {name: str(file) for name, file in code.files.items()}

    def add_data(self, named: list[str], code: Dependencies, verdict: Verdict) -> None:
        """`named` are the paths among the env's arguments."""
        read = {file for file in verdict.read if _is_data(file)}
        files = read | code.data
        for path in named:
            if os.path.isfile(path) and Path(path).suffix.lower() not in _LOG_SUFFIXES:
                files.add(path)
        # It may read the other files of a data folder later.
        folders = {*filter(os.path.isdir, named), *filter(self._is_inside_the_project, map(os.path.dirname, read))}
        for folder in folders:
            if suffixes := {Path(file).suffix for file in read if Path(file).is_relative_to(folder)}:
                files |= set(_first_few(_files_under(folder, suffixes)))
        for file in map(Path, sorted(filter(os.path.isfile, files - verdict.written))):
            home = next((folder for folder in self._folders if file.is_relative_to(folder)), None)
            label = str(file.relative_to(home) if home else file)
            with suppress(OSError):
                self.provenance.data[label], self._files[label] = _file_digest(file), str(file)

    def add_episodes(self, name: str, trace: Trace) -> None:
        """A slow env may be played for fewer steps another time, and then it isn't compared."""
        self.provenance.episodes[f"{name}, in {len(trace)} steps,"] = xxh3_64(repr(trace).encode()).hexdigest()

    def record(self) -> State:
        """What provenance.json holds."""
        return asdict(self.provenance) | {"files": self._files}

    def _is_inside_the_project(self, folder: str) -> bool:
        return Path(folder) not in self._folders and any(home in Path(folder).parents for home in self._folders)

    def _add_versions(self, modules: Iterable[str]) -> None:
        self.provenance.versions |= {name: version for name in modules if (version := _version(name))}


def changes_on_disk(record: State) -> list[str]:
    """The files of a record that no longer hold what they did."""
    reasons = []
    for name, file in record.get("files", {}).items():
        with suppress(OSError):
            if name in record["code"] and source_digest(Path(file).read_bytes()) != record["code"][name]:
                reasons.append(f"the code of {name} has changed")
            if name in record["data"] and _file_digest(Path(file)) != record["data"][name]:
                reasons.append(f"the data in {name} has changed")
    return reasons


def _changed(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """A file that has only moved is the same."""
    return [
        name for name, digest in old.items() if new.get(name) != digest and (name in new or digest not in new.values())
    ]


def _version(module: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(module)
    version = getattr(sys.modules.get(module), "__version__", None)
    return version if isinstance(version, str) else None


def _is_data(file: str) -> bool:
    is_code = file.endswith(_CODE_SUFFIXES) or "__pycache__" in file
    return not (is_code or file.startswith(_SYSTEM_FOLDERS) or is_installed(file))


def _files_under(folder: str, suffixes: set[str]) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not os.path.exists(os.path.join(parent, name, "job.yaml")))
        yield from (os.path.join(parent, name) for name in sorted(files) if Path(name).suffix in suffixes)


def _first_few(files: Iterator[str]) -> Iterator[str]:
    """A large dataset must not hold up the start."""
    total = 0
    for file in filter(os.path.isfile, islice(files, _MOST_FILES)):
        if (total := total + os.path.getsize(file)) > _MOST_BYTES:
            return
        yield file


def _file_digest(file: Path) -> str:
    """Of a file over 512 MiB, it reads that much, in pieces that are evenly spaced."""
    size = file.stat().st_size
    digest = xxh3_64(str(size).encode())
    with file.open("rb") as stream:
        for start in range(0, size, max(_PIECE_BYTES, size // _MOST_PIECES)):
            stream.seek(start)
            digest.update(stream.read(_PIECE_BYTES))
    return digest.hexdigest()
