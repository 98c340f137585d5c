"""Checking a sweep file, as `trouper check` does a job."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from trouper.api.training import rehearse
from trouper.errors import JobError
from trouper.spec import syntax
from trouper.spec.draft import read_text
from trouper.sweep.definition import Definition, Values
from trouper.sweep.settings import SweepSettings
from trouper.sweep.state import identity


def is_sweep_file(name: str) -> bool:
    """Whether it has a key that only a sweep has. A file that can't be read is left to be reported as a job."""
    with suppress(JobError):
        if os.path.isfile(path := Path(name).expanduser()):
            data = syntax.parse(read_text(path), name).data
            has_a_jobs_key = isinstance(data, dict) and "job" not in data and data.keys() & {"env", "dataset"}
            return isinstance(data, dict) and bool(data.keys() & SweepSettings.model_fields) and not has_a_jobs_key
    return False


def check_sweep(path: Path, overrides: Iterable[str]) -> str:
    """Validates all of its jobs, and rehearses enough of them to try each listed value.

    It gives the sweep as YAML, after a comment that counts its runs.
    """
    definition = Definition(path.expanduser(), overrides)
    tried: set[str] = set()
    for values in _examples(definition):
        if new := {identity({name: value}) for name, value in (values or {"": None}).items()} - tried:
            tried |= new
            with (draft := definition.draft(values)).locating():
                rehearse(draft.job(), draft.folder, "check")
    settings = definition.settings
    runs = sum(len(definition.seeds(cell)) for cell in definition.cells)
    runs *= settings.search.trials if settings.search else settings.population.size if settings.population else 1
    data = settings.model_dump(mode="json", exclude_none=True) | {"job": definition.job_data}
    return f"# {runs:,} run{'s' * (runs != 1)}\n{syntax.dump(data)}"


def _examples(definition: Definition) -> list[Values]:
    choices = [{name: value} for name, dimension in definition.space.items() for value in dimension.values or ()]
    return [*definition.cells, *(definition.cells[0] | choice for choice in choices)]
