"""What passes between a run and the scheduler that shares CPUs between it and other runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Footprint:
    """The CPUs that a run's workers take now, and how far that can change without affecting its result."""

    cpus: int
    least_cpus: int
    most_cpus: int
    is_training: bool = False  # which it is once its workers have finished a round
    inexact: str = ""  # why a resume would not be exact, if it is known that it would not


@dataclass
class Allowance:
    """Another thread sets `cpus`, and reads `footprint`. The run does the opposite, between rounds."""

    cpus: int | None = None  # None is no limit
    footprint: Footprint | None = None
