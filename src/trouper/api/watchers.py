"""Setting up those who watch a run: the display, TensorBoard, Prometheus and W&B."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from trouper.secrecy import Secrets
from trouper.spec.draft import Draft
from trouper.spec.job import Job
from trouper.storage.checkpoints import Checkpoint
from trouper.storage.run_folder import RunFolder
from trouper.telemetry.display import display
from trouper.telemetry.observer import Observer
from trouper.telemetry.prometheus import JobReading, RunningJobs, serving
from trouper.telemetry.tensorboard import TensorBoardLog
from trouper.telemetry.wandb_feed import require_wandb, wandb_feed
from trouper.training.saved_runs import with_jobs


def require_trackers(job: Job) -> None:
    if job.tracking.wandb:
        require_wandb()


def _copy_policy(run: RunFolder, place: Path) -> None:
    """As a run folder that `load_policy` opens, with no credentials and none of the state of training."""
    policy = with_jobs(run.checkpoints.policy(None), lambda text: Draft.from_text(text, "job").without_secrets().text())
    copy = RunFolder(place)
    copy.write_job(policy.job)
    copy.write_summary(run.summary())
    copy.checkpoints.save(Checkpoint(policy, {}), keep=1)


class Watchers(ExitStack):
    """Whatever can be refused is refused here, before there is a cluster or a run folder."""

    def __init__(self, job: Job, progress: bool, metrics: str | None) -> None:
        super().__init__()
        require_trackers(job)
        self._progress, self._exported = progress, RunningJobs()
        if metrics:
            self.enter_context(serving(metrics, self._exported))

    @contextmanager
    def observing(self, job: Job, folder: RunFolder, name: str, title: str) -> Iterator[list[Observer]]:
        with ExitStack() as exits:
            reading = JobReading(name, job.env.name, job.algorithm.name)
            observers: list[Observer] = [exits.enter_context(self._exported.showing(name, reading))]
            if settings := job.tracking.wandb:
                config = job.model_dump(mode="json")
                config = Secrets(data=config).hidden_in(config)
                feed = wandb_feed(settings, folder.path, name, config, partial(_copy_policy, folder))
                observers.append(exits.enter_context(feed))
            if job.tracking.tensorboard:
                observers.append(exits.enter_context(closing(TensorBoardLog(folder.tensorboard))))
            if self._progress:
                observers.append(exits.enter_context(display(title)))
            yield observers
