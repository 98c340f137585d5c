"""What replay shards, the learner and the runner tell each other."""

from dataclasses import dataclass, field

from trouper.arrays import Array, Tree
from trouper.experience import Owner
from trouper.replay.rate_limiter import RateLimiter


@dataclass(frozen=True)
class StoredSteps:
    """Steps [N, ...], each with where its episode stood up to n steps later."""

    observations: Tree
    actions: Array
    rewards: Array  # the discounted sum over those steps
    discounts: Array  # of the next observation's value; 0 after a termination
    next_observations: Tree
    extras: Tree = field(default_factory=dict)  # where each sample is a sequence, as `replay/sequences.py` describes


@dataclass(frozen=True)
class ShardStats:
    """The statistics of a replay shard after a round's inserts."""

    size: int  # steps that can be sampled
    mass: float  # the sum of their priorities
    segments: int  # how many of its newest segments still hold rows that it has
    seconds: float  # of work since it last reported


@dataclass(frozen=True)
class SampleBatch:
    """The samples that one replay shard has drawn for a round."""

    places: Array  # of its samples among the round's, which are the minibatches end to end
    ids: Array
    priorities: Array
    transitions: StoredSteps
    owner: Owner = ()


@dataclass(frozen=True)
class Feedback:
    """The absolute errors of the samples that a round learned from, by shard."""

    ids: list[Array]
    errors: list[Array]


FromReplay = RateLimiter | SampleBatch
"""What the replay service sends a learner with a round: the count of updates so far, and each shard's samples."""
