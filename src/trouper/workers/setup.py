"""What every worker is told about its job."""

from dataclasses import dataclass

from trouper.networks.blueprint import Blueprint
from trouper.spaces import Spaces


@dataclass(frozen=True)
class Setup:
    seed: int
    blueprint: Blueprint

    @property
    def spaces(self) -> Spaces:
        return self.blueprint.spaces
