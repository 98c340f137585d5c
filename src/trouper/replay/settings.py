"""The job's `replay` section."""

from typing import Annotated, Literal, Self

from pydantic import Field

from trouper.settings import AnyCase, BoolOrAuto, Count, Fraction, FractionSchedule, Section, Switch, Whole, constant


class HindsightSettings(Section):
    strategy: Annotated[Literal["future", "final", "episode"], AnyCase] = "future"
    """Which of its episode's achieved goals a step is given: a later one, the last, or any."""
    goals: Annotated[Count, Field(le=1000)] = 4
    """The number of samples with such a goal for each with its own."""


class ReplaySettings(Section):
    capacity: Count = 1_000_000
    """The size of the replay buffer in steps, over all shards. The envs share them equally. The default shrinks to fit
    in 4 GiB, and grows to hold a dataset."""
    shards: Annotated[Count, Field(le=4096)] = 1
    """The number of processes that hold the replay buffer, each for a range of the envs. Add more for a replay that
    outgrows one node, or when the display names it as the bottleneck."""
    n_step: Annotated[Count, Field(le=100)] = 1
    """The number of steps of reward before bootstrapping; by default 2 for FlashSAC, 3 for DQN and discrete SAC, and 5
    for IQL. It is fewer at an episode's end and at the newest steps, and has no off-policy correction."""
    prioritized: bool = False
    """Samples in proportion to (absolute TD error + 1e-6) ^ `alpha`. A new step gets the highest priority of the latest
    round of updates."""
    alpha: Fraction = 0.6
    """The exponent of the priorities."""
    beta: FractionSchedule = constant(0.4)
    """The exponent of the importance weights, which are divided by the largest in their minibatch."""
    hindsight: Annotated[HindsightSettings | None, Switch] = None
    """`true`, or any of its keys, turns on [hindsight experience replay](replay.md#hindsight)."""
    sequence_length: Annotated[Count, Field(le=4096)] | None = None
    """The number of steps in each sample for [a recurrent policy](replay.md#sequences), 16 by default."""
    burn_in: Annotated[Whole, Field(le=4096)] | None = None
    """The number of steps before those, which only bring the hidden state up to date. It is 8 by default."""
    share_frames: bool = True
    """Keeps [each frame of a stack once](replay.md#memory), except with hindsight or sequences."""
    save: bool = True
    """Whether [checkpoints hold the replay](replay.md#checkpoints)."""
    on_device: BoolOrAuto = "auto"
    """Keeps the replay buffer [in the learner](gpus.md#a-replay-on-the-device). `auto` does where every shard is a
    tensor env on the GPU."""

    @property
    def window(self) -> int:
        """The number of rows that one sample is read from."""
        return (self.burn_in or 0) + self.sequence_length + self.n_step if self.sequence_length else 1

    def with_sequences(self, length: int, burn_in: int) -> Self:
        """Gives a copy with these for the keys that the job leaves out."""
        burn_in = burn_in if self.burn_in is None else self.burn_in
        return self.model_copy(update={"sequence_length": self.sequence_length or length, "burn_in": burn_in})
