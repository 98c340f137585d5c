"""Keeping secrets out of what is logged or shared, and a server's out of its jobs' processes."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import quote, unquote

from trouper import credentials
from trouper.variables import named_in, reference

HIDDEN = "[hidden]"

_THE_SERVERS_OWN = ("TROUPER_TOKEN", "TROUPER_REDIS")
_SHORTEST_WORD = 4
_PLAIN_WORD = re.compile(r"[a-z_]{1,15}")  # such as the password "postgres", which other text may hold by chance


class Secrets:
    """Those that are `known`, those of the environment, and any in some plain `data`, such as a job's."""

    def __init__(self, known: Iterable[str | None] = (), data: Any = None) -> None:
        origins = dict.fromkeys(filter(None, known), "a secret of the server")
        origins |= {value: f"the variable {name}" for name, value in _of_environment(named_in(data))}
        origins |= {value: f"the job's {key}" for key, value in _of_data(data, "")}
        self._origins = {form: origin for value, origin in origins.items() for form in _forms(value)}
        self.values = sorted((v for v in self._origins if len(v) >= _SHORTEST_WORD), key=len, reverse=True)

    def hidden(self, text: str) -> str:
        """For a message or a line of a log."""
        for value in self.values:
            if len(value) >= credentials.SHORTEST:
                text = text.replace(value, HIDDEN)
            elif value in text:
                text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", HIDDEN, text)
        return _replace_groups(credentials.IN_ANY_TEXT, text, lambda _: HIDDEN)

    def hidden_in(self, data: Any) -> Any:
        """A copy of plain data without secrets."""
        return self._replaced(data, "", lambda key, secret: HIDDEN)

    def as_variables(self, data: Any) -> Any:
        """A copy of plain data in which each secret gives way to a variable that is named after its key."""
        names: dict[str, Any] = dict.fromkeys(named_in(data))

        def variable(key: str, secret: str) -> str:
            stem = re.sub(r"[^A-Z\d]+", "_", key.upper()).lstrip("_0123456789") or "SECRET"
            candidates = [stem, *(f"{stem}_{number}" for number in range(2, len(names) + 2))]
            return reference(next(name for name in candidates if names.setdefault(name, secret) == secret))

        return self._replaced(data, "", variable)

    def origin_of_one_in(self, content: bytes) -> str | None:
        """Says whose secret a file holds, if it holds one that it would not by chance."""
        found = (value for value in self._distinctive() if value.encode(errors="replace") in content)
        return next((self._origins[value] for value in found), None)

    def environment(self) -> dict[str, str]:
        """For a process that runs a job. It keeps the keys of Ray, the storage and W&B, which it needs."""
        return {name: value for name, value in os.environ.items() if name not in _THE_SERVERS_OWN}

    def _distinctive(self) -> list[str]:
        return [v for v in self.values if len(v) >= credentials.SHORTEST and not _PLAIN_WORD.fullmatch(v)]

    def _replaced(self, data: Any, key: str, stand_in: Callable[[str, str], str]) -> Any:
        if isinstance(data, dict | list | tuple):
            items = [self._replaced(inner, own, stand_in) for own, inner in credentials.keyed(data, key)]
            return dict(zip(data, items, strict=True)) if isinstance(data, dict) else type(data)(items)
        if credentials.is_credential(key, data):
            return stand_in(key, str(data))
        if not isinstance(data, str):
            return data
        if len(data) >= credentials.SHORTEST and data in self._origins:
            return stand_in(key, data)
        text = _replace_groups(credentials.IN_AN_ARGUMENT, data, lambda secret: stand_in(f"{key}_secret", secret))
        for value in self._distinctive():
            if value in text:
                text = text.replace(value, stand_in(f"{key}_secret", value))
        return text


def _of_environment(named: list[str]) -> Iterator[tuple[str, str]]:
    for name, value in os.environ.items():
        is_secret = name in named or (name != "PWD" and credentials.is_credential(name.lower(), value))
        found = [value] if is_secret else []
        yield from ((name, text) for text in found + credentials.inside(value) if len(text) >= credentials.SHORTEST)


def _of_data(data: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(data, dict | list | tuple):
        for own, inner in credentials.keyed(data, key):
            yield from _of_data(inner, own)
        return
    if credentials.is_credential(key, data):
        yield key, str(data)
    if isinstance(data, str):
        yield from ((key, found) for found in credentials.inside(data))


def _forms(value: str) -> set[str]:
    """As a URL, Python and JSON write it."""
    return {value, unquote(value), quote(value, safe="", errors="replace"), repr(value)[1:-1], json.dumps(value)[1:-1]}


def _replace_groups(patterns: Iterable[re.Pattern[str]], text: str, stand_in: Callable[[str], str]) -> str:
    def replace(found: re.Match[str]) -> str:
        if named_in(found[1]):
            return found[0]
        before, after = found.string[found.start() : found.start(1)], found.string[found.end(1) : found.end()]
        return before + stand_in(found[1]) + after

    for pattern in patterns:
        text = pattern.sub(replace, text)
    return text
