"""The built-in algorithms, a file for each. The names here are their configs, which can be imported without torch."""

from trouper.algorithms.configs.base import Retunable, ShapesNetworks
from trouper.algorithms.configs.off_policy import CriticsConfig, DqnConfig, OffPolicyConfig, SacConfig, Td3Config
from trouper.algorithms.configs.offline import BcConfig, IqlConfig
from trouper.algorithms.configs.on_policy import ActorCriticConfig, ImpalaConfig, PpoConfig
from trouper.settings import Count, Fraction, NonNegative, Positive, Schedule, Whole

__all__ = [
    "ActorCriticConfig",
    "BcConfig",
    "Count",
    "CriticsConfig",
    "DqnConfig",
    "Fraction",
    "ImpalaConfig",
    "IqlConfig",
    "NonNegative",
    "OffPolicyConfig",
    "Positive",
    "PpoConfig",
    "Retunable",
    "SacConfig",
    "Schedule",
    "ShapesNetworks",
    "Td3Config",
    "Whole",
]
