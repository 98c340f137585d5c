"""Run folders on the Hugging Face Hub. HF_ENDPOINT and HF_TOKEN are read by its own client."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from trouper.errors import JobError, RunError
from trouper.extras import import_extra
from trouper.secrecy import Secrets

SCHEME = "hf://"
CODE = "code"  # the folder of a run's modules
_ADDRESS = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?/?", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_RUN_FILES = ["job.yaml", "summary.json", "metrics.jsonl", "checkpoints/step-*"]
_IN_A_NEW_REPO = {".gitattributes", "README.md"}


class Address(NamedTuple):
    repo: str
    revision: str | None = None

    @staticmethod
    def parse(text: str) -> "Address":
        if not (found := _ADDRESS.fullmatch(text.removeprefix(SCHEME))) or ".." in text:
            raise JobError(f"{text!r:.100} is not a repository; write {SCHEME}OWNER/NAME, with @REVISION if you like")
        return Address(found["repo"], found["revision"])

    def __str__(self) -> str:
        return SCHEME + "@".join(filter(None, self))


def download(address: Address, with_code: bool) -> tuple[Path, Address]:
    """Gives a folder in the Hub's cache, which must not be written to, and the address of that very commit."""
    with _calling(address) as hub:
        from huggingface_hub import constants

        patterns = _RUN_FILES + [f"{CODE}/*"] * with_code
        # When the Hub fails, its client gives whatever is cached. That is right only for a commit, or offline.
        may_move = not (constants.HF_HUB_OFFLINE or _COMMIT.fullmatch(address.revision or ""))
        newest = hub.HfApi().model_info(address.repo, revision=address.revision).sha if may_move else None
        folder = Path(hub.snapshot_download(address.repo, revision=address.revision, allow_patterns=patterns))
        if newest and folder.name != newest:
            folder = Path(hub.snapshot_download(address.repo, revision=newest, allow_patterns=patterns))
    if not (folder / "checkpoints").is_dir():
        raise JobError(f"{address} holds no Trouper run; give a repository that `trouper push` wrote")
    return folder, address._replace(revision=folder.name)


def upload(folder: Path, address: Address, private: bool, message: str) -> Address:
    """As one commit, which replaces any earlier run. Gives that commit's address."""
    if address.revision:
        raise JobError(f"a run is pushed to the main branch; leave out @{address.revision}")
    with _calling(address) as hub:
        api = hub.HfApi()
        api.create_repo(address.repo, private=private or None, exist_ok=True)
        found = api.model_info(address.repo)
        if private and not found.private:
            raise JobError(f"{address} exists and is public; make it private on the Hub, or choose another name")
        held = {file.rfilename for file in found.siblings or ()}
        if held - _IN_A_NEW_REPO and "job.yaml" not in held:
            raise JobError(f"{address} holds something other than a Trouper run; choose another name")
        files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
        stale = sorted(name for name in held - files.keys() if name.startswith(("checkpoints/", f"{CODE}/")))
        changes = [*map(hub.CommitOperationDelete, stale), *(hub.CommitOperationAdd(*file) for file in files.items())]
        return address._replace(revision=api.create_commit(address.repo, changes, commit_message=message).oid)


@contextmanager
def _calling(address: Address) -> Iterator[Any]:
    hub = import_extra("huggingface_hub", "hub", str(address))
    from huggingface_hub import constants, errors

    try:
        yield hub
    except JobError:
        raise
    except errors.RevisionNotFoundError:
        raise JobError(f"{address}: the repository has no such revision") from None
    except errors.HFValidationError as error:
        raise JobError(f"{address}: {error}") from None
    except Exception as error:  # Its HTTP library's own come through too.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, errors.LocalTokenNotFoundError):
            raise JobError(
                f"{address} doesn't exist, or your token doesn't allow this; check the name, and run `hf auth login` "
                "or set HF_TOKEN"
            ) from None
        advice = "try again, or set HF_HUB_OFFLINE=1 to use the copy that was last downloaded"
        reason = Secrets().hidden(str(cause or error))[:500]
        raise RunError(f"{address}: the Hub at {constants.ENDPOINT} failed ({reason}); {advice}") from None
