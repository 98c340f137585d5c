"""The job's `replay` section."""

from typing import Annotated

from pydantic import Field

from trouper.settings import BoolOrAuto, Count, Fraction, FractionSchedule, Section, constant


class ReplaySettings(Section):
    """The defaults of `capacity` and `n_step` give way to the env and the algorithm."""

    capacity: Count = 1_000_000
    shards: Annotated[Count, Field(le=4096)] = 1
    n_step: Annotated[Count, Field(le=100)] = 1
    prioritized: bool = False
    alpha: Fraction = 0.6
    beta: FractionSchedule = constant(0.4)
    share_frames: bool = True
    save: bool = True
    on_device: BoolOrAuto = "auto"
