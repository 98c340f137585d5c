"""Writes keys.md from the schemas of jobs and sweeps. A key's meaning is the docstring under its field."""

import ast
import inspect
import json
import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from trouper.actions import Choices, Ranges
from trouper.algorithms.configs import ALGORITHMS
from trouper.envs.settings import EnvSettings
from trouper.errors import JobError
from trouper.league.settings import LeagueSettings
from trouper.settings import Schedule, Section
from trouper.spec.job import Job
from trouper.sweep.settings import SweepSettings

PAGE = Path(__file__).with_name("keys.md")
INTRODUCTION = """# Every key

<!-- `make keys` writes this page from the schema. -->

[Job files](jobs.md) has the syntax. `trouper check` prints a job with its defaults, some of which follow the env."""
WORDS = {bool: "true, false", int: "count", float: "number", str: "text", Schedule: "[schedule](jobs.md#schedules)"}
ACTIONS = {"Discrete": Choices(size=2), "Box": Ranges(shape=(1,), dtype="float32", low=(-1,), high=(1,))}

Variants = dict[str, Section]
"""One section's defaults, under the name of each case in which they may differ."""


@cache
def meanings(kind: type) -> dict[str, str]:
    (definition,) = ast.parse(inspect.getsource(kind)).body
    found = {
        field.target.id: " ".join(below.value.value.split())
        for field, below in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(getattr(below, "value", None), ast.Constant)
        if isinstance(below, ast.Expr)
    }
    bases = (base for base in reversed(kind.__bases__) if issubclass(base, Section))
    return {name: meaning for base in bases for name, meaning in meanings(base).items()} | found


def options(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Annotated:
        yield from options(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        yield from (option for part in get_args(annotation) for option in options(part))
    elif annotation is not NoneType:
        yield annotation


def is_section(kind: Any) -> bool:
    return inspect.isclass(kind) and issubclass(kind, Section) and kind is not Schedule


def takes(annotation: Any) -> str:
    def wording(option: Any) -> str:
        if get_origin(option) is Literal:
            return ", ".join(f"`{value}`" for value in get_args(option))
        return WORDS.get(option) or {tuple: "list"}.get(get_origin(option), "section" if option is not Any else "any")

    return ", ".join(dict.fromkeys(map(wording, options(annotation))))


def shown(value: Any) -> str:
    if isinstance(value, Schedule):
        slope = f" to {shown(value.end)} over {f'{shown(value.steps)} steps' if value.steps else 'the run'}"
        return shown(value.start) + slope * (not value.constant)
    if isinstance(value, Section) or value in (None, (), {}):
        return ""
    if type(value) is int and value >= 10_000:
        return f"{value / 1e6:g}M" if value >= 1e6 else f"{value / 1e3:g}k"
    if type(value) is float:
        return re.sub(r"(\.0)?e-0", "e-", f"{value:.1e}") if 0 < value < 0.002 else f"{value:g}"
    return f"`{value}`" if isinstance(value, str) else json.dumps(value)


def default(name: str, kind: type[Section], variants: Variants) -> str:
    """The first case's, and then those that differ."""
    cases: dict[str, list[str]] = {}
    for case, section in variants.items():
        cases.setdefault(shown(getattr(section, name)), []).append(case)
    if not cases:
        return "required" if (field := kind.model_fields[name]).is_required() else shown(field.default)
    usual, *others = cases
    return "; ".join([usual, *(f"{', '.join(cases[value])}: {value}" for value in others)])


def table(title: str, start: str, kind: type[Section], variants: Variants, said: dict[str, str]) -> Iterator[str]:
    """An algorithm's row that an earlier one has too is only named. `said` has the first algorithm of each row."""
    yield f"\n{title}\n\n| Key | Takes | Default | Meaning |\n|---|---|---|---|"
    algorithm = next((name for name, own in ALGORITHMS.items() if own is kind), None)
    shared: dict[str, list[str]] = {}
    for name, field in kind.model_fields.items():
        if algorithm and name == "name":
            continue
        meaning = meanings(kind)[name].removesuffix(".")
        row = f"| `{start}{name}` | {takes(field.annotation)} | {default(name, kind, variants)} | {meaning} |"
        if algorithm and said.setdefault(row, algorithm) != algorithm:
            shared.setdefault(said[row], []).append(f"`{name}`")
        else:
            yield row
    for first, names in shared.items():
        yield f"| {', '.join(names)} | | | As in [`{first}`](#algorithm-{first}) |"


def inner_sections(annotation: Any, path: str) -> Iterator[tuple[str, type[Section]]]:
    for option in options(annotation):
        if is_section(option):
            yield path, option
        elif get_origin(option) in (tuple, dict):
            is_list = get_origin(option) is tuple
            yield from inner_sections(get_args(option)[not is_list], f"{path}.{'N' if is_list else 'NAME'}")


def sections(kind: type[Section], start: str) -> Iterator[tuple[str, type[Section]]]:
    for name, field in kind.model_fields.items():
        for path, inner in inner_sections(field.annotation, start + name):
            yield path, inner
            if inner is not EnvSettings or path == "env":
                yield from sections(inner, f"{path}.")


def variants_of(path: str, kind: type[Section]) -> Variants:
    if kind in ALGORITHMS.values():
        found = {}
        for case, action in ACTIONS.items():
            try:
                fitted = kind().fitted(action)
            except JobError:
                continue
            found[case] = fitted.model_copy(update={"target_entropy": "auto"})  # which follows the space's size
        return found
    if kind is LeagueSettings:
        fitted = {name: kind(scheme=name).fitted() for name in ("alphastar", "self_play", "fictitious")}
        return {f"`{name}`": own.model_copy(update={"scheme": kind().scheme}) for name, own in fitted.items()}
    if path in ("network", "normalize", "rollout"):
        return {name.upper(): getattr(Job(env="X", algorithm=name), path) for name in ALGORITHMS}
    return {}


def page() -> str:
    lines, said = [INTRODUCTION], dict[str, str]()
    for title, root in (("A job", Job), ("A sweep", SweepSettings)):
        lines += table(f"## {title}", "", root, {"": Job(env="X")} if root is Job else {}, said)
        places: dict[type[Section], list[str]] = {}
        for path, kind in dict.fromkeys(sections(root, "")):
            places.setdefault(kind, []).append(path)
        for kind, paths in places.items():
            names = [f"algorithm: {name}" for name, own in ALGORITHMS.items() if own is kind] or paths
            if names != ["algorithm"]:  # The keys of the user's own are its own.
                heading = "### " + ", ".join(f"`{name}`" for name in names)
                start = f"{paths[0]}." if len(paths) == 1 else ""
                lines += table(heading, start, kind, variants_of(paths[0], kind), said)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
