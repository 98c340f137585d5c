"""What every worker is told about its job."""

from dataclasses import dataclass

from trouper.networks.settings import NetworkSettings
from trouper.spaces import Spaces


@dataclass(frozen=True)
class Setup:
    seed: int
    spaces: Spaces
    network: NetworkSettings
