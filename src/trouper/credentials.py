"""Recognising a credential: by the name that it is given under, or by its place inside a text."""

import re
from typing import Any

from trouper.objects import is_placeholder
from trouper.variables import named_in

SHORTEST = 6  # Any shorter value would match ordinary text.

# These match names in snake case. Whatever stands under the first is a credential.
_CERTAIN = re.compile(
    r"passw(or)?d|passphrase|credential|authorization|client_?secret|(^|_)pwd($|_)"
    r"|(api|access|secret|private|license|account)_?key|(api|access|auth|bearer|refresh|session)_?token"
)
_LIKELY = re.compile(r"(token|secret)s?(_\d+)?$|^(auth|pass|cookie)$|(^|_)dsn$")
_POSSIBLE = re.compile(r"(^|_)(tokens?|secrets?|auth|pass|cookie)($|_)")
_HARMLESS = re.compile(
    r"_(file|path|dir|length|mode|type|sock)$|(^|_)(pad|bos|eos|unk|sep|cls|mask|stop|special)_tokens?$"
)
_RANDOM_TEXT = re.compile(r"(?=[a-zA-Z]*\d)(?=\d*[a-zA-Z])[a-zA-Z\d]{16}|[\da-f]{8}(-[\da-f]{4}){3}")

_WORDS = r"[\w-]*(?:password|passwd|pwd|secret|token|(?:api|access|account)[_-]?key)"
# In each of these, the one group is the credential.
IN_ANY_TEXT = (
    re.compile(r"""://[^\s/@:{]*:(?!\d+/)([^\s'"]+)@"""),
    re.compile(r"https?://([^\s/@:]+)@"),
    re.compile(rf"""(?i)[?&](?:{_WORDS}|[\w-]*(?:key|signature|credential)|sig|auth)=([^\s&#'"]+)"""),
    re.compile(r"\bBearer +([\w.~+/=-]{8,})"),
)
# In a traceback, these would match lines of code too.
IN_AN_ARGUMENT = (
    *IN_ANY_TEXT,
    re.compile(rf"(?i)(?:^|[\s;,]){_WORDS} ?= ?([^\s;,]+)"),
    re.compile(rf"""(?i)["']{_WORDS}["']\s*:\s*["']([^"']+)"""),
)


def is_credential(key: str, value: Any) -> bool:
    """`key` is in snake case."""
    if (
        type(value) not in (str, int)
        or value == ""
        or named_in(value)
        or is_placeholder(value)
        or _HARMLESS.search(key)
    ):
        return False
    if _CERTAIN.search(key):
        return True
    if not isinstance(value, str) or len(value) < SHORTEST:
        return False
    if _LIKELY.search(key) or (_POSSIBLE.search(key) and any(map(str.isdigit, value))):
        return True
    return bool(re.search(r"keys?$", key) and _RANDOM_TEXT.search(value))


def inside(text: str) -> list[str]:
    """Such as the password of a URL."""
    return [found for pattern in IN_AN_ARGUMENT for found in pattern.findall(text) if not named_in(found)]


def keyed(data: dict[Any, Any] | list[Any] | tuple[Any, ...], key: str) -> list[tuple[str, Any]]:
    """The values in a container that stands under `key`, each with the key by which it is judged.

    All that lies under a key such as `credentials` is secret too. In a list, a flag or a header's name is the key of
    the item after it.
    """
    if isinstance(data, dict):
        is_secret = _CERTAIN.search(key) or key in ("auth", "secrets")
        return [
            (f"{snake_case(name)}_credential" if is_secret else snake_case(name), inner) for name, inner in data.items()
        ]
    keys = [key] * len(data)
    for index, item in enumerate(data[:-1]):
        if isinstance(item, str) and re.fullmatch(r"--[\w-]+|[A-Z][A-Za-z-]+", item) and not _CERTAIN.search(key):
            keys[index + 1] = snake_case(item)
    return list(zip(keys, data, strict=True))


def snake_case(name: Any) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", str(name)).lower().strip("_")
