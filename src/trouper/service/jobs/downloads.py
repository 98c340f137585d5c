"""Reading a job's run folder, as its last commit has it."""

from collections.abc import Iterator, Sequence

from trouper.bundles import stays_inside
from trouper.errors import JobError
from trouper.service.jobs.archive import Archive
from trouper.service.jobs.errors import Missing, NoSuchFile, Superseded, WrongState
from trouper.service.jobs.outputs import StoredFile
from trouper.service.jobs.store import Store

_MOST_PATHS = 100


def pieces(
    store: Store, archive: Archive, job_id: str, paths: Sequence[str]
) -> Iterator[tuple[str, StoredFile, int, bytes]]:
    """Each with its file's path and its offset. A caller's path only picks among the commit's, and is never opened."""
    if len(paths) > _MOST_PATHS:
        raise JobError(f"a download may name {_MOST_PATHS} paths; name their folder, or none for all")
    for path in paths:
        if not stays_inside(path.removesuffix("/")):
            raise JobError(f"the path {path!r:.100} must lie in the run folder, as summary.json or checkpoints do")
    job, commit = store.get(job_id), store.commit(job_id)
    if not commit.files:
        raise WrongState(f"job {job.id} is {job.state} and has stored no files; see `trouper jobs get {job.id}`")
    names = {name for path in paths for name in _below(path, list(commit.files))} or commit.files
    # The logs are replaced at every commit, and checkpoints last for several.
    for name in sorted(names, key=lambda name: (name.startswith("checkpoints/"), name)):
        file, offset = commit.files[name], 0
        try:
            for data in archive.pieces(file.key):
                yield name, file, offset, data
                offset += len(data)
        except Missing:
            if file.key in store.commit(job_id).keys:
                raise
            raise Superseded(f"newer checkpoints replaced job {job.id}'s; download again, or pause it first") from None


def _below(path: str, names: list[str]) -> list[str]:
    if found := [name for name in names if f"{name}/".startswith(f"{path.removesuffix('/')}/")]:
        return found
    tops = sorted({name.partition("/")[0] for name in names})
    raise NoSuchFile(f"the run folder has no {path!r:.100}; it holds {', '.join(tops)}")
