"""What every worker is told about its job."""

from dataclasses import dataclass

from trouper.networks.array_policy import ArrayPolicy
from trouper.networks.settings import HeadSettings, NetworkSettings
from trouper.spaces import Spaces
from trouper.weights import Weights


@dataclass(frozen=True)
class Setup:
    seed: int
    spaces: Spaces
    network: NetworkSettings
    head: HeadSettings

    def policy(self, weights: Weights) -> ArrayPolicy:
        return ArrayPolicy(self.spaces, self.network, self.head, weights)
