"""What the settings of every algorithm have."""

from abc import abstractmethod
from typing import Any, ClassVar, Self

from trouper.networks.settings import HeadSettings
from trouper.settings import Fraction, Positive, Schedule, Section
from trouper.spaces import Choices, Ranges


class BaseSettings(Section):
    implementation: ClassVar[str]
    section_defaults: ClassVar[dict[str, dict[str, Any]]]  # for the job's other sections

    name: str
    lr: Schedule
    gamma: Fraction = 0.99
    max_grad_norm: Positive | None = None

    @abstractmethod
    def fitted(self, action: Choices | Ranges) -> Self:
        """With every default that depends on the action space or on another key. Refuses a space it can't learn."""

    @abstractmethod
    def head(self, action: Choices | Ranges) -> HeadSettings:
        """How the policy network's outputs become actions."""
