"""How a run stands."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trouper.spec.job import Job
from trouper.storage.checkpoints import SavedPolicy
from trouper.storage.run_folder import RunFolder
from trouper.training.counters import Counters
from trouper.training.diagnosis import describe_all


@dataclass(frozen=True)
class Result:
    """What `summary.json` holds, and the folder that it is in."""

    path: Path
    status: str  # running, succeeded, interrupted or failed
    reason: str | None  # the key that ended the run, such as steps or mean_return; a callback's reason; or its error
    env_steps: int
    updates: int
    episodes: int
    mean_return: float | None
    eval_return: float | None  # of the latest evaluation
    seconds: float
    steps_per_second: float
    weights_sha256: str | None  # of the newest checkpoint
    restarts: int
    exact: bool
    inexact_reasons: list[str]
    diagnoses: list[str]  # what has gone wrong in a known way, and which key to change

    def __fspath__(self) -> str:
        """Lets it stand for its run folder, as in `load_policy(result)`."""
        return str(self.path)

    def metrics(self) -> list[dict[str, Any]]:
        """Gives the rows of `metrics.jsonl`, as `pandas.DataFrame` takes them."""
        return RunFolder(self.path).rows(until=self.env_steps)


def write_summary(
    folder: RunFolder, job: Job, counters: Counters, saved: SavedPolicy | None, status: str, reason: str | None = None
) -> Result:
    inexact = ["rollout.order is arrival"] * (job.rollout.order == "arrival") + counters.inexact
    result = Result(
        path=folder.path,
        status=status,
        reason=reason,
        env_steps=counters.env_steps,
        updates=counters.updates,
        episodes=counters.episodes,
        mean_return=counters.mean_return,
        eval_return=counters.eval_return,
        seconds=round(counters.seconds, 3),
        steps_per_second=round(counters.steps_per_second, 1),
        weights_sha256=saved.weights.sha256() if saved else None,
        restarts=folder.restarts,
        exact=not inexact,
        inexact_reasons=inexact,
        diagnoses=describe_all(counters),
    )
    folder.write_summary({name: value for name, value in asdict(result).items() if name != "path"})
    return result
