"""The failures that users see as a message, without a traceback of ours."""

Key = tuple[str | int, ...]
"""A place in a job, such as ("algorithm", "lr")."""


class JobError(ValueError):
    """A bad job or call. Nothing was trained."""

    def __init__(self, message: str, key: Key = ()) -> None:
        super().__init__(message)
        self.key = key


class RunError(RuntimeError):
    """The run failed. Its checkpoints are intact."""
