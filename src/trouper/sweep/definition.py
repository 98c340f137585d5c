"""Reading a sweep file, and refusing it if any of its jobs is not valid."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from trouper.errors import JobError, Key, dotted
from trouper.hints import suggest
from trouper.settings import Section
from trouper.spec import syntax
from trouper.spec.draft import Draft, read_text
from trouper.spec.explain import wording
from trouper.spec.job import Job
from trouper.sweep.settings import PopulationSettings, SearchSettings, SweepSettings
from trouper.sweep.space import Dimension
from trouper.sweep.state import Trial, identity
from trouper.training.configuring import configured
from trouper.training.offline import is_online
from trouper.training.resuming import retunable

MOST_RUNS = 10_000
Values = dict[str, Any]
"""By a job's dotted keys."""

_SECTIONS: dict[str, type[Section]] = {"search": SearchSettings, "population": PopulationSettings}


class Definition:
    def __init__(self, path: Path, overrides: Iterable[str] = ()) -> None:
        """The `overrides` are of the job."""
        self._path, parsed = path, syntax.parse(read_text(path), str(path))
        self._lines = parsed.lines
        if not isinstance(parsed.data, dict) or not parsed.data.get("job"):
            raise JobError(
                f"{path}: a sweep has `job:`, which is a job's keys, a job file or a recipe, as in `job: ppo-cartpole`"
            )
        try:
            self.settings = settings = SweepSettings.model_validate(parsed.data)
        except ValidationError as failure:
            errors = sorted(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
            raise JobError("\n".join(dict.fromkeys(map(self._explain, errors[:10])))) from None
        self._base = self._read_job(settings.job).override(overrides)
        if (count := math.prod(map(len, settings.grid.values())) * max(1, len(settings.seeds))) > MOST_RUNS:
            raise JobError(f"{path}: its grid and seeds make {count:,} runs, and {MOST_RUNS:,} is the most; split it")
        cells = (dict(zip(settings.grid, values, strict=True)) for values in product(*settings.grid.values()))
        self._cells = {identity(cell): cell for cell in cells}
        self.cells: list[Values] = list(self._cells.values())
        self.space = dict(settings.space)
        for cell in self.cells:
            self._check(cell)

    @property
    def job_data(self) -> Any:
        return syntax.parse(self._base.text(), str(self._path)).data

    def includes(self, trial: Trial) -> bool:
        return identity(trial.cell) in self._cells and trial.seed in self.seeds(trial.cell)

    def draft(self, values: Values) -> Draft:
        draft = copy.deepcopy(self._base)
        for name in sorted(values, key=lambda name: name.count(".")):
            listed = (line for key, line in self._lines.items() if key[0] != "job" and dotted(key).endswith(f".{name}"))
            line = next(listed, None)
            draft.set(tuple(name.split(".")), copy.deepcopy(values[name]), f"{self._path}" + f":{line}" * bool(line))
        return draft

    def job(self, values: Values) -> Job:
        return self.draft(values).job()

    def seeds(self, cell: Values) -> Sequence[int]:
        return self.settings.seeds or [self.job(cell).seed]

    def own_values(self, cell: Values) -> Values:
        """What the job itself gives the keys of the space, where that lies inside."""
        found, job = Values(), self.job(cell).model_dump(mode="json")
        for name, dimension in self.space.items():
            with suppress(LookupError, TypeError):
                value = job
                for part in name.split("."):
                    value = value[part]
                found |= {name: value} if dimension.holds(value) else {}
        return found

    def _read_job(self, given: Any) -> Draft:
        folder = self._path.absolute().parent
        if isinstance(given, str):
            return Draft.of(folder / given if (folder / given).is_file() else given)
        lines = {key[1:]: line for key, line in self._lines.items() if key[0] == "job"}
        return Draft.from_parsed(syntax.Parsed(given, lines), str(self._path), folder)

    def _check(self, cell: Values) -> None:
        usual = {name: next(_extremes(dimension)) for name, dimension in self.space.items()}
        job = self.job(cell | usual)
        for name, dimension in self.space.items():
            for value in _extremes(dimension):
                self.job(cell | usual | {name: value})
            if not dimension.values and not self._takes(cell | usual | {name: sum(dimension.ends) / 2 + 1e-9}):
                self.space[name] = dimension.model_copy(update={"integer": True})
        if self.settings.population or job.dataset:  # The checks below depend on what the algorithm says of itself.
            job = configured(job, self._base.folder)
        if self.space and not (self.settings.metric or job.evaluation or is_online(job)):
            problem = "a run that only reads a dataset has no return to compare; give the job `evaluation`"
            raise JobError(self._at(("job",), f"{problem}, or the sweep a `metric`"))
        if self.settings.population and job.stop.at_step:
            raise JobError(self._at(("job",), "a population sets stop.at_step itself; end it with `steps`"))
        tunable = retunable(job)
        for name in self.space if self.settings.population else ():
            if ".".join(name.split(".")[:2]) not in tunable:
                problem = f"a run can't change {name} as it goes on, so put that in a grid or a search."
                raise JobError(self._at(("population", "space", name), f"{problem} It can: {', '.join(tunable)}"))

    def _takes(self, values: Values) -> bool:
        with suppress(JobError):
            return bool(self.job(values))
        return False

    def _explain(self, error: ErrorDetails) -> str:
        key = error["loc"]
        if error["type"] == "missing":
            return self._at(key, f"{dotted(key)} is required")
        if error["type"] != "extra_forbidden":
            return self._at(key, f"{dotted(key) or 'a sweep'} {wording(error)}")
        section = Dimension if len(key) > 2 else _SECTIONS.get(str(key[0]), SweepSettings) if key[1:] else SweepSettings
        valid = list(section.model_fields)
        hint = suggest(str(key[-1]), valid) or "."
        return self._at(key, f"unknown key {dotted(key)!r:.80}{hint} The keys there are: {', '.join(valid)}")

    def _at(self, key: Key, message: str) -> str:
        line = next((self._lines[key[:n]] for n in range(len(key), 0, -1) if key[:n] in self._lines), None)
        return f"{self._path}{f':{line}' * bool(line)}: {message}"


def _extremes(dimension: Dimension) -> Iterator[Any]:
    return iter(dimension.values or map(dimension.nearest, dimension.ends))
