"""Choosing how a policy acts: on NumPy's arrays where it is a plain MLP, and otherwise in torch."""

from trouper.devices.settings import DeviceSettings
from trouper.networks.acting import ActingPolicy
from trouper.networks.array_policy import ArrayPolicy
from trouper.networks.model_config import ModelConfig
from trouper.weights import Weights


def acting_policy(
    config: ModelConfig, weights: Weights, device: DeviceSettings | None = None, with_values: bool = False
) -> ActingPolicy:
    """Naming a `device` asks for torch. Only a policy `with_values` is sure to be able to run its critic."""
    network, has_critic = config.network, with_values and config.head.has_critic
    bodies = [network.actor_body, network.critic_body] if has_critic else [network.actor_body]
    has_encoder = network.own_encoder or any(leaf.channels or leaf.entities for leaf in config.spaces.inputs)
    has_other_layers = network.memory != "none" or network.head or has_encoder
    if all(body.is_plain_mlp for body in bodies) and not has_other_layers and not device:
        return ArrayPolicy(config, weights)
    from trouper.networks.torch_policy import TorchPolicy

    return TorchPolicy(config, weights, device or DeviceSettings())
