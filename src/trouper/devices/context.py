"""The context of an update: the device, the other learners, and how far the run has come.

Optimisers, normalisers and compiled functions find it here, so that an algorithm has none of it to pass around.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

from trouper.devices.base import Device
from trouper.devices.recording import Unread, unrecorded
from trouper.devices.team import ALONE, Team
from trouper.settings import Schedule, constant


class UpdateContext:
    """One learner's context. It lasts as long as the learner, because compiled functions hold its tensors."""

    def __init__(self, device: Device, team: Team = ALONE, total_steps: int = 1, kernels: bool = True) -> None:
        self.device, self.team, self.total_steps, self.kernels = device, team, total_steps, kernels
        self.rounds = 0  # that have begun here
        self.updates = 0  # from a replay buffer, with the one under way
        self._env_steps = 0
        self._schedules: dict[Schedule, Tensor] = {}
        self._intervals: list[int] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def begin_round(self, env_steps: int) -> None:
        """Moves every schedule on. They follow env steps, and never the clock."""
        self.rounds, self._env_steps = self.rounds + 1, env_steps
        for schedule, value in self._schedules.items():
            if not schedule.constant:
                value.fill_(schedule.at(env_steps, self.total_steps))

    @property
    def env_steps(self) -> int:
        """The number of env steps before this round."""
        return Unread(self._env_steps).read("env_steps")

    def value(self, schedule: Schedule) -> Tensor:
        if schedule not in self._schedules:
            with unrecorded():
                self._schedules[schedule] = self.device.scalar(schedule.at(self._env_steps, self.total_steps))
        return self._schedules[schedule]

    def every(self, interval: int) -> bool:
        if interval not in self._intervals:
            self._intervals.append(interval)
        return self.updates % interval == 0

    def phase(self, update: int) -> tuple[bool, ...]:
        """Gives what `every` would answer in this update, for each interval that it has been asked about."""
        return tuple([update % interval == 0 for interval in self._intervals])


_current = ContextVar("context", default=UpdateContext(Device()))  # noqa: B039 (Code outside a run shares this one.)


def current() -> UpdateContext:
    return _current.get()


def scheduled(schedule: Schedule | float) -> Tensor:
    """Gives a schedule's value in this round, as a tensor that a compiled function reads anew at each call."""
    return current().value(schedule if isinstance(schedule, Schedule) else constant(schedule))


def mean_over_learners(value: Tensor) -> Tensor:
    """Averages a tensor over the job's learners, so that they all make the same decision. It has no gradient."""
    return current().team.mean(value.detach())
