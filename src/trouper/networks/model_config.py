"""Everything that decides a model's shape. It can be sent to a worker, and needs no torch."""

from dataclasses import dataclass
from itertools import pairwise

from trouper.networks.settings import HeadSettings, NetworkSettings, NormalizeSettings
from trouper.spaces import Spaces
from trouper.user_code import UserCode
from trouper.weights import Weights


@dataclass(frozen=True)
class ModelConfig:
    spaces: Spaces
    network: NetworkSettings
    normalize: NormalizeSettings
    head: HeadSettings
    code: UserCode
    bf16: bool = False
    kernels: bool = False  # whether its layers may run as compiled kernels

    @property
    def rough_bytes(self) -> int:
        """The size of the weights, but for those of the user's own modules. It errs on the high side."""
        network, pictures = self.network, [leaf.picture_shape for leaf in self.spaces.pictures]
        inputs = sum(512 if leaf.channels else leaf.features for leaf in self.spaces.inputs)
        memory = 0 if network.memory == "none" else network.memory_size
        count = 8 * memory**2 * network.transformer.layers if network.memory == "transformer" else 0
        count += 4 * memory * (inputs + memory) + sum(512 * height * width for _, height, width in pictures)
        for body in (network.actor_body, network.critic_body):
            count += sum(a * b for a, b in pairwise((inputs + memory, *body.hidden, self.head.width)))
            count += sum(8 * size**2 for size in body.hidden) if body.name == "residual" else 0
        return 4 * count


@dataclass(frozen=True)
class TrainedModel:
    config: ModelConfig
    weights: Weights
