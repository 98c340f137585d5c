"""What a callback sees of its run, and what it can ask for."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trouper.arrays import as_array
from trouper.envs.calls import EnvCall
from trouper.spec.job import Job

if TYPE_CHECKING:
    from trouper.api.policy import Policy

_LATER_METRICS = ("eval_return", "eval_length", "eval_success_rate", "success_rate")  # which a round may lack


@dataclass
class Requests:
    """What one call of a callback has asked for. The runner acts on it once that call has returned."""

    logs: dict[str, float] = field(default_factory=dict)
    calls: list[EnvCall] = field(default_factory=list)
    stop_reason: str | None = None
    is_closed: bool = False  # whether the call has returned

    def close(self) -> None:
        self.is_closed = True


class Round:
    """The figures of the round that has just ended. Its metrics are worked out only if a callback reads them."""

    def __init__(
        self, read_metrics: Callable[[], dict[str, Any]], returns: list[float], logs: dict[str, float] | None = None
    ) -> None:
        self._read_metrics, self.returns = read_metrics, returns
        self.logs = {} if logs is None else logs  # of the callbacks so far

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return self._read_metrics()


@dataclass(frozen=True)
class Run:
    """A run between two rounds. It holds only for the call that it is passed to.

    Attributes:
        job: The resolved job.
        path: The run folder.
        env_steps: The number of env steps so far, like `rounds` and `episodes`.
    """

    job: Job = field(repr=False)
    path: Path
    env_steps: int
    rounds: int
    episodes: int
    _round: Round = field(repr=False)
    _requests: Requests = field(repr=False)
    _policy: Callable[[str | None], "Policy"] = field(repr=False)

    @property
    def metrics(self) -> Mapping[str, Any]:
        """A row of metrics for this round alone, with what callbacks have logged in it."""
        return self._round.metrics | self._round.logs | self._requests.logs

    @property
    def returns(self) -> list[float]:
        """The returns of the training episodes that ended in this round, or of the last 100 of them."""
        return list(self._round.returns)

    def log(self, name: str, value: Any) -> None:
        """Adds a number to the next row of metrics. None, NaN and infinity are left out."""
        if not (isinstance(name, str) and name and name.isprintable()):
            raise ValueError(f"a metric's name must be a line of text, not {name!r:.60}")
        if name in self._round.metrics or name in _LATER_METRICS:
            raise ValueError(f"{name} is one of the run's own metrics; log under another name, such as my/{name}")
        number = as_array(math.nan if value is None else value)
        if number.size != 1 or number.dtype.kind not in "biuf":
            raise ValueError(f"the metric {name} must be one number, not {value!r:.60}")
        if math.isfinite(item := number.item()):
            self._open_requests.logs[name] = int(item) if isinstance(item, bool) else item

    def stop(self, reason: str = "callback") -> None:
        """Ends the run after this round, as a success with this `reason`."""
        self._open_requests.stop_reason = str(reason) or "callback"

    def call_envs(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Calls a method of every training env, before the first round that the current weights collect.

        That is `rollout.lag` rounds from now, so it has no result to give. The arguments must be plain data.
        """
        self._open_requests.calls.append(EnvCall.of(method, args, kwargs))

    def policy(self, name: str | None = None) -> "Policy":
        """Gives a copy of the current policy. `name` picks one of several, as in `load_policy`."""
        return self._policy(name)

    @property
    def _open_requests(self) -> Requests:
        if self._requests.is_closed:
            raise ValueError("this run was kept from an earlier call; use the one that each call is given")
        return self._requests
