"""Finding the name that a user meant. No hint is better than one that leads to something else."""

import re
from collections.abc import Iterable

_LONGEST = 200
_LETTERS_PER_SLIP = 4


def suggest(name: str, known: Iterable[str]) -> str:
    """Gives the end of an error message, or "" if no known name is like this one."""
    found = nearest(name, known)
    return f"; did you mean {found}?" if found else ""


def nearest(name: str, known: Iterable[str]) -> str | None:
    """Gives the known name of which this one is a misspelling, or else one that has the same words and a few more."""
    known, given = list(known), _letters(name)
    slips = {own: count for own in known if (count := _slips(given, _letters(own))) is not None}
    if slips:
        return min(slips, key=slips.__getitem__)
    words = _words(name)
    longer = [own for own in known if words and words <= _words(own) and len(_words(own) - words) <= 2]
    return min(longer, key=len, default=None)


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name[:_LONGEST].lower())


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name[:_LONGEST].lower()))


def _slips(given: str, known: str) -> int | None:
    """Counts the slips of the hand that turn `known` into `given`. It is None if there are too many.

    Short names that differ a little are often different things, as ppo and ppg or relu and celu are.
    """
    most = max(1, min(len(given), len(known)) // _LETTERS_PER_SLIP)
    if abs(len(given) - len(known)) > most:
        return None
    is_swap = sorted(given) == sorted(known)
    if len(known) <= _LETTERS_PER_SLIP and not is_swap:
        is_replaced = len(given) == len(known) < _LETTERS_PER_SLIP and given.isalpha()
        if is_replaced or given[:1] != known[:1] or len(given) < 2:
            return None
    count = _edit_distance(given, known)
    return count if count <= min(most, 3) else None


def _edit_distance(first: str, second: str) -> int:
    """Each letter that is added, dropped, replaced, or swapped with the next counts once."""
    rows = [list(range(len(second) + 1))]
    for i, letter in enumerate(first, 1):
        row = [i]
        for j, other in enumerate(second, 1):
            row.append(min(rows[-1][j] + 1, row[-1] + 1, rows[-1][j - 1] + (letter != other)))
            if i > 1 and j > 1 and (letter, other) == (second[j - 2], first[i - 2]):
                row[j] = min(row[j], rows[-2][j - 2] + 1)
        rows.append(row)
    return rows[-1][-1]
