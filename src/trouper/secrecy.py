"""Keeping secrets out of logs, errors and run folders, and a server's out of its jobs' processes."""

import os
import re
from collections.abc import Iterable

_THE_SERVERS_OWN = ("TROUPER_TOKEN", "TROUPER_REDIS")
_SECRET_NAME = re.compile(r"(?i)(TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY)$")
_SHORTEST = 6  # Any shorter would garble ordinary text.


class Secrets:
    def __init__(self, known: Iterable[str | None] = ()) -> None:
        values = {*filter(None, known), *(value for name, value in os.environ.items() if _SECRET_NAME.search(name))}
        self._values = sorted((value for value in values if len(value) >= _SHORTEST), key=len, reverse=True)

    def hidden(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, "[hidden]")
        return text

    def environment(self) -> dict[str, str]:
        """For a process that runs a job. It keeps the keys of Ray, the storage and W&B, which it needs."""
        return {name: value for name, value in os.environ.items() if name not in _THE_SERVERS_OWN}
