"""What the settings of every algorithm have."""

from abc import abstractmethod
from typing import Any, ClassVar, Self

from trouper.actions import Action
from trouper.networks.settings import HeadSettings, NetworkSettings
from trouper.settings import Fraction, Section


class BaseSettings(Section):
    implementation: ClassVar[str]
    section_defaults: ClassVar[dict[str, dict[str, Any]]]  # for the job's other sections

    name: str
    gamma: Fraction = 0.99
    """The discount."""

    @abstractmethod
    def defaults_for(self, network: NetworkSettings, pictures: bool) -> dict[str, Any]:
        """The defaults that differ for this network. Refuses one that it can't train."""

    @abstractmethod
    def fitted(self, action: Action) -> Self:
        """With every default that depends on the action space or on another key. Refuses a space it can't learn."""

    @abstractmethod
    def head(self, action: Action) -> HeadSettings:
        """How the policy network's outputs become actions."""
