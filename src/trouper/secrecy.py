"""Keeping secrets out of what is logged or shared, and a server's out of its jobs' processes."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote, unquote

from trouper.variables import named_in, reference

HIDDEN = "[hidden]"

_THE_SERVERS_OWN = ("TROUPER_TOKEN", "TROUPER_REDIS")
_SHORTEST = 6  # Any shorter would garble ordinary text.
# These two match names in snake case.
_SECRET_KEY = re.compile(
    r"(secrets?|token|passphrase|credentials?|authorization|(api|access|secret|private|license|account)_?key(_id)?)$"
    r"|passw(or)?d(?!_(file|path|length))|(^|_)(auth|pass|pwd|cookie|dsn)$"
)
_TOKENISERS_KEY = re.compile(r"(^|_)(pad|bos|eos|unk|sep|cls|mask|start|end|stop)_token$")
_SECRET_VARIABLE = re.compile(r"(^|_)(secret|token)_(?!.*(file|path)$)|_key$")
_RANDOM_TEXT = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[\w+/=.-]{16,}")
_PARAMETERS = r"[\w-]*(?:password|passwd|pwd|secret|token|key|signature|credential)|sig|auth"
# In each, the one group is the secret.
_IN_URLS = [
    re.compile(r"://[^\s/@:]*:([^\s/]+)@"),
    re.compile(r"https?://([^\s/@:]+)@"),
    re.compile(rf"(?i)[?&](?:{_PARAMETERS})=([^\s&#'\"]+)"),
    re.compile(r"\bBearer +([\w.~+/=-]{8,})"),
]
_IN_SETTINGS = re.compile(
    r"(?i)(?:^|[\s;,])[\w-]*(?:password|passwd|pwd|secret|token|(?:api|account)[_-]?key) ?= ?([^\s;,]+)"
)


class Secrets:
    """Those that are `known`, those of the environment, and any in some plain `data`, such as a job's."""

    def __init__(self, known: Iterable[str | None] = (), data: Any = None) -> None:
        values = {*filter(None, known), *_of_environment(), *_of_data(data, "")}
        values |= {os.environ.get(name, "") for name in named_in(data)}
        values |= {form(value) for value in values for form in (unquote, _quoted)}
        self.values = sorted((value for value in values if len(value) >= _SHORTEST), key=len, reverse=True)

    def hidden(self, text: str, stand_in: str = HIDDEN) -> str:
        for value in self.values:
            text = text.replace(value, stand_in)
        for pattern in _IN_URLS:
            text = _without_group(pattern, text, stand_in)
        return text

    def hidden_in(self, data: Any, as_variables: bool = False, key: str = "") -> Any:
        """A copy of plain data without secrets. Each may give way to a variable that is named after its key."""
        if isinstance(data, dict):
            return {name: self.hidden_in(inner, as_variables, _inner_key(key, name)) for name, inner in data.items()}
        if isinstance(data, list | tuple):
            return type(data)(self.hidden_in(inner, as_variables, key) for inner in data)
        name = re.sub(r"\W", "_", key, flags=re.ASCII).upper().lstrip("0123456789") or "SECRET"
        if _is_credential(key, data):
            return reference(name) if as_variables else HIDDEN
        if not isinstance(data, str):
            return data
        stand_in = reference(f"{name}_SECRET") if as_variables else HIDDEN
        return _without_group(_IN_SETTINGS, self.hidden(data, stand_in), stand_in)

    def environment(self) -> dict[str, str]:
        """For a process that runs a job. It keeps the keys of Ray, the storage and W&B, which it needs."""
        return {name: value for name, value in os.environ.items() if name not in _THE_SERVERS_OWN}


def _of_environment() -> Iterator[str]:
    for name, value in os.environ.items():
        if name != "PWD" and (_SECRET_KEY.search(name.lower()) or _SECRET_VARIABLE.search(name.lower())):
            yield value
        yield from _inside(value)


def _of_data(data: Any, key: str) -> Iterator[str]:
    if isinstance(data, dict):
        for name, inner in data.items():
            yield from _of_data(inner, _inner_key(key, name))
    elif isinstance(data, list | tuple):
        for inner in data:
            yield from _of_data(inner, key)
    elif _is_credential(key, data):
        yield from (str(data), *_inside(str(data)))
    elif isinstance(data, str):
        yield from _inside(data)


def _inner_key(key: str, name: Any) -> str:
    """In snake case. All that lies under a key such as `credentials` is secret too."""
    name = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", str(name)).lower()
    return f"{name}_{key}" if key.endswith(("credentials", "credential", "auth", "secrets")) else name


def _is_credential(key: str, value: Any) -> bool:
    if type(value) is int:
        return bool(re.search(r"passw(or)?d$", key))
    if not isinstance(value, str) or not value or named_in(value) or _TOKENISERS_KEY.search(key):
        return False
    looks_random = key.endswith("key") and _RANDOM_TEXT.fullmatch(value)
    return bool(_SECRET_KEY.search(key) or looks_random)


def _inside(text: str) -> Iterator[str]:
    return (found for pattern in (*_IN_URLS, _IN_SETTINGS) for found in pattern.findall(text) if not named_in(found))


def _without_group(pattern: re.Pattern[str], text: str, stand_in: str) -> str:
    def replace(found: re.Match[str]) -> str:
        if named_in(found[1]):
            return found[0]
        return text[found.start() : found.start(1)] + stand_in + text[found.end(1) : found.end()]

    return pattern.sub(replace, text)


def _quoted(value: str) -> str:
    return quote(value, safe="", errors="replace")
