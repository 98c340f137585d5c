"""Opening a submitted job in a process that is about to run its code."""

import os
from pathlib import Path

from trouper.service.jobs.permissions import Permissions
from trouper.spec.draft import Draft
from trouper.training.configuring import SHIPPED


def opened(text: str, code: Path | None, permissions: Permissions) -> Draft:
    """The permissions are checked again, since this server may not be the one that took the job."""
    job = (draft := Draft.from_text(text, "job")).job()
    permissions.require(job, has_code=bool(code))
    if not code:
        permissions.require_definitions(job)
        return draft
    draft.override({"module_paths": [*job.module_paths, os.getcwd()]})
    os.chdir(code)
    draft.folder = SHIPPED
    return draft
