"""Sizes and lengths of time, as people write them."""

import re

from trouper.errors import JobError

_BYTES = {"": 1} | {
    prefix + ending: base**power
    for power, prefix in enumerate("kmgtp", 1)
    for ending, base in (("", 1000), ("i", 1024))
}
_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_NUMBER = r"(\d{1,18}(?:\.\d+)?) ?"


def parse_bytes(text: str, option: str) -> int:
    found = re.fullmatch(_NUMBER + "([kmgtp]i?|)b?", text.strip().lower())
    if not found or (text.strip()[-1].isdigit() and float(found[1])):  # A bare 50 was hardly meant as bytes.
        raise JobError(f"{option} takes a size such as 500MB or 8GiB, and not {text!r:.40}")
    return round(float(found[1]) * _BYTES[found[2]])


def parse_seconds(text: str, option: str) -> float:
    found = re.fullmatch(_NUMBER + "([dhms])", text.strip().lower())
    if not (found and float(found[1])):
        raise JobError(f"{option} takes a time such as 90s, 45m, 12h or 30d, and not {text!r:.40}")
    return float(found[1]) * _SECONDS[found[2]]


def format_bytes(size: float) -> str:
    for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 2**power:
            return f"{size / 2**power:,.1f} {unit}"
    return f"{size:.0f} B"


def format_seconds(seconds: float) -> str:
    unit = next((unit for unit, length in _SECONDS.items() if seconds >= length), "s")
    return f"{round(seconds / _SECONDS[unit], 1):g}{unit}"


def format_count(count: float, unit: str) -> str:
    return f"{count:g} {unit}{'s' * (count != 1)}"
