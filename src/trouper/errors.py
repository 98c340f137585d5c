"""The failures that users see as a message, without a traceback of ours."""

Key = tuple[str | int, ...]
"""A place in a job, such as ("algorithm", "lr")."""


class JobError(ValueError):
    """A bad job or call. Nothing was trained."""

    def __init__(self, message: str, key: Key = ()) -> None:
        super().__init__(message)
        self.key = key


class NoCluster(JobError):
    """The Ray cluster can't be joined, though it may be later."""


class RunError(RuntimeError):
    """The run failed. Its checkpoints are intact."""


class ClusterLost(RunError):
    """Ray's head, or the runner's own node, has gone. The run is sound, and can be resumed."""


class EvaluationFailed(RunError):
    """The training so far is sound."""


class Setback(RunError):
    """A failure that may not come again, so the runner tries once more."""

    def __init__(self, message: str, culprit: str = "a worker") -> None:
        super().__init__(message)
        self.culprit = culprit


class EnvFault(Setback):
    """An env raised or hung. The culprit is its shard, or the evaluation."""


class WorkerLost(Setback):
    """A process died, or can't be reached. The culprit is the worker's name."""
