"""Everything that decides a model's shape, without torch."""

from dataclasses import dataclass
from itertools import pairwise

from trouper.devices.settings import DeviceSettings
from trouper.networks.acting import ActingPolicy
from trouper.networks.array_policy import ArrayPolicy
from trouper.networks.settings import HeadSettings, NetworkSettings, NormalizeSettings
from trouper.spaces import Spaces
from trouper.user_code import UserCode
from trouper.weights import Weights


@dataclass(frozen=True)
class Blueprint:
    spaces: Spaces
    network: NetworkSettings
    normalize: NormalizeSettings
    head: HeadSettings
    code: UserCode
    bf16: bool = False

    def policy(self, weights: Weights, device: DeviceSettings | None = None) -> ActingPolicy:
        """On arrays where the networks are plain MLPs and no `device` is asked for, and in torch otherwise."""
        network = self.network
        if network.memory == "none" and not network.own_encoder and not self.spaces.pictures and not device:
            return ArrayPolicy(self.spaces, network, self.normalize, self.head, weights)
        from trouper.networks.torch_policy import TorchPolicy

        return TorchPolicy(self, weights, (device or DeviceSettings()).open())

    @property
    def rough_bytes(self) -> int:
        """Of the weights, but for those of the user's own encoder. It errs on the high side."""
        pictures = [leaf.picture_shape for leaf in self.spaces.pictures]
        inputs = sum(512 if leaf.channels else leaf.features for leaf in self.spaces.inputs)
        memory = self.network.memory_size * (self.network.memory != "none")
        sizes = (inputs + memory, *self.network.hidden, self.head.width)
        mlps = 2 * sum(a * b for a, b in pairwise(sizes))
        return 4 * (mlps + 4 * memory * (inputs + memory) + sum(512 * h * w for _, h, w in pictures))
