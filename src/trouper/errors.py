"""The failures that users see as a message, without a traceback of ours."""

Key = tuple[str | int, ...]
"""A place in a job, such as ("algorithm", "lr")."""


def dotted(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).removeprefix(".")


class JobError(ValueError):
    """A bad job or call. Nothing was trained."""

    def __init__(self, message: str, key: Key = ()) -> None:
        super().__init__(message)
        self.key = key


class NoCluster(JobError):
    """The Ray cluster can't be joined, though it may be later."""


class ServerFull(JobError):
    """A server, or the caller's part of its queue or its storage, has no room now. It may take the call later."""


class AccessDenied(JobError):
    """A server refuses the caller's token, or what the caller's role or quota or its operator doesn't allow."""


class RunError(RuntimeError):
    """The run failed. Its checkpoints are intact."""


class ClusterLost(RunError):
    """Ray's head, or the runner's own node, has gone. The run is sound, and can be resumed."""


class EvaluationFailed(RunError):
    """The training so far is sound."""


class RetryableError(RunError):
    """A failure that may not come again, so the runner retries. The culprit is the worker or shard that failed."""

    def __init__(self, message: str, culprit: str = "a worker") -> None:
        super().__init__(message)
        self.culprit = culprit


class EnvFault(RetryableError):
    """An env raised or hung. The culprit is its shard, or the evaluation."""


class WorkerLost(RetryableError):
    """A process died, or can't be reached. The culprit is the worker's name."""


GPU = "the GPU"
_GPU_FAILURES = ("CUDA error", "cuDNN error", "CUDA driver error", "NCCL error")


def gpu_failure(error: BaseException) -> WorkerLost | None:
    """After one of CUDA's own errors, a process can't use its GPU again, so it is as good as lost."""
    first_line = str(error).partition("\n")[0]
    is_cudas = isinstance(error, RuntimeError) and first_line.startswith(_GPU_FAILURES)
    return WorkerLost(f"{GPU} failed: {first_line}", GPU) if is_cudas else None
