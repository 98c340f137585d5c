"""The job service's token, as its server and its clients read it."""

import re

from trouper.errors import JobError


def clean_token(text: str, origin: str) -> str | None:
    """Without the line ending that a file, or a Kubernetes Secret made from one, leaves on it."""
    if not re.fullmatch(r"[!-~]{0,1024}", token := text.removeprefix("\ufeff").strip()):
        raise JobError(f"{origin} must hold one word of up to 1,024 ASCII characters")
    return token or None
