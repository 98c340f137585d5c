"""What a row of the replay holds."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from trouper.actions import Choices
from trouper.spaces import Spaces, Stacks

TERMINAL, NO_STEP = -1, 0  # in the column `ahead`


@dataclass(frozen=True)
class Layout:
    """A row is one observation, or the newest frame of one, and the step that was taken from it.

    `ahead` is how many rows later that step's next observation lies. `behind` is how many rows before this one
    belong to its stack; any older frames repeat the oldest of those. `age` is how many rows before it
    belong to its episode.
    """

    spaces: Spaces
    stacks: Stacks
    extras: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the shapes of the fragments' that it keeps
    whole_episodes: bool = False  # whether rows have an `age`, and the observation after a termination has a row
    reward_shape: tuple[int, ...] = ()  # A team has a reward for each agent.
    truncations: str = ""  # a team's leaf that flags the agents which were just truncated. No return reaches past it.
    seats: int = 1  # the agents or teams of one env whose steps it holds. Each has rows of its own, as an env does.

    @cached_property
    def columns(self) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
        """The shape and dtype of each, for one row."""
        action, columns = self.spaces.action, self.spaces.columns
        discrete = isinstance(action, Choices)
        return {
            **{leaf.name: (self.stacks.frame_shape(leaf), leaf.numpy_dtype) for leaf in self.spaces.leaves},
            "action": ((), np.min_scalar_type(action.size - 1)) if discrete else ((columns,), np.dtype("float32")),
            "reward": (self.reward_shape, np.dtype("float32")),
            "ahead": ((), np.dtype("int8")),
            "behind": ((), np.dtype("uint8")),
            **{name: (shape, np.dtype("float32")) for name, shape in self.extras.items()},
            **({"age": ((), np.dtype("int32"))} if self.whole_episodes else {}),
        }

    @property
    def row_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.columns.values())

    @property
    def extra_bytes(self) -> int:
        return sum(4 * math.prod(shape) for shape in self.extras.values())

    @property
    def device_row_bytes(self) -> int:
        """Of a step in a replay on the learner's device, which keeps both of its observations whole."""
        return self.sample_bytes + 8

    @property
    def sample_bytes(self) -> int:
        """Of one sample on its way to the learner."""
        return 2 * self.spaces.observation_bytes + 4 * self.spaces.action.size + 28
