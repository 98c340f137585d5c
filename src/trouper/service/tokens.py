"""The job service's token, as its server and its clients read it."""

import os
import re
from pathlib import Path

from trouper.errors import JobError

MAKE_ONE = "python -c 'import secrets; print(secrets.token_hex())'"


def read_token(file: Path | None = None) -> str | None:
    """From that file, TROUPER_TOKEN, or the file that TROUPER_TOKEN_FILE names."""
    if not file and (token := clean_token(os.environ.get("TROUPER_TOKEN", ""), "TROUPER_TOKEN")):
        return token
    if not (name := file or os.environ.get("TROUPER_TOKEN_FILE")):
        return None
    try:
        token = clean_token(Path(name).read_text("utf-8", "replace"), str(name))
    except OSError as error:
        raise JobError(f"the token's file {name} can't be read: {error.strerror}") from None
    if not token:
        raise JobError(f"the token's file {name} is empty; fill it by: {MAKE_ONE}")
    return token


def clean_token(text: str, origin: str) -> str | None:
    """Without the line ending that a file, or a Kubernetes Secret made from one, leaves on it."""
    if not re.fullmatch(r"[!-~]{0,1024}", token := text.removeprefix("\ufeff").strip()):
        raise JobError(f"{origin} must hold one word of up to 1,024 ASCII characters")
    return token or None
