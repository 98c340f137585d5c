"""The results of long runs, which are kept in a file so that a benchmark that was stopped goes on."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any


def remembered(file: Path, key: list[Any], measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Gives the result that the file holds under this key, or else measures it and adds it."""
    for line in file.read_text().splitlines() if file.exists() else ():
        if (entry := json.loads(line))["key"] == key:
            return entry["result"]
    result = measure()
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a") as lines:
        lines.write(json.dumps({"key": key, "result": result}) + "\n")
    return result
