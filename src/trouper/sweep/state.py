"""`sweep.json`: what a sweep has decided so far, and how each of its runs stands."""

import json
import re
import secrets
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from trouper.errors import JobError
from trouper.secrecy import Secrets
from trouper.storage.files import replace_file

FORMAT_VERSION = 1
FILE = "sweep.json"


def identity(*values: Any) -> str:
    """The same for equal data, whatever the order of its keys, and after a round trip through JSON."""
    return json.dumps(json.loads(json.dumps(values)), sort_keys=True)


class Trial(BaseModel):
    """One run. Its name is that of its folder."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    name: str = Field("", pattern=r"^(\w[\w.=-]*)?$")
    cell: dict[str, Any]  # the grid's values
    settings: dict[str, Any] = {}  # the search's or the population's
    seed: int  # as the sweep lists it
    candidate: int | None = None  # of a search
    generation: int | None = None  # of a population, like the next two
    member: int | None = None
    parent: str | None = None  # whose checkpoint it continues from
    keys: dict[str, Any] = {}  # any others of the job that the sweep sets
    state: Literal["waiting", "running", "succeeded", "pruned", "failed"] = "waiting"
    reason: str | None = None  # as in summary.json
    score: float | None = None
    rungs: dict[int, float] = {}  # its score after each tenth of its steps
    env_steps: int = 0
    weights_sha256: str | None = None
    job_id: str | None = None  # on a job service
    tries: int = 0

    @property
    def ended(self) -> bool:
        return self.state not in ("waiting", "running")

    @property
    def values(self) -> dict[str, Any]:
        return self.cell | self.settings | {"seed": self.seed} | self.keys


class SweepState(BaseModel):
    """The content of `sweep.json`."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    format_version: int = FORMAT_VERSION
    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    fixed: dict[str, Any]  # what a resume can't change
    trials: list[Trial] = []

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            data = json.loads((folder / FILE).read_bytes())
            if (version := data["format_version"]) <= FORMAT_VERSION:
                return cls.model_validate(data)
        except (OSError, ValueError, LookupError, TypeError):
            raise JobError(
                f"{folder / FILE} is damaged; restore it from a backup. The runs beside it are whole"
            ) from None
        raise JobError(f"{folder / FILE} has format version {version}, which needs a newer Trouper; upgrade")

    def save(self, folder: Path) -> None:
        replace_file(folder / FILE, self.model_dump_json(indent=1) + "\n")

    def add(self, trial: Trial) -> None:
        shown = Secrets().hidden_in(trial.cell) | trial.model_dump(
            include={"seed", "candidate", "generation", "member"}, exclude_none=True
        )
        words = "-".join(f"{name.rpartition('.')[2]}={value}" for name, value in shown.items())
        trial.name = f"{len(self.trials):03}-" + re.sub(r"[^\w.=-]+", "_", words, flags=re.ASCII)[:80]
        self.trials.append(trial)

    def named(self, name: str) -> Trial:
        return next(trial for trial in self.trials if trial.name == name)

    def current(self) -> list[Trial]:
        """Without the generations of a population that a later one, which has a result, has taken over from."""
        newest: dict[str, int] = {}
        for trial in self.trials:
            if trial.state == "succeeded":
                newest[identity(trial.cell, trial.seed)] = trial.generation or 0
        return [t for t in self.trials if (t.generation or 0) == newest.get(identity(t.cell, t.seed), 0)]
