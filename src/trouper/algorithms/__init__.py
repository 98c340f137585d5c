"""The built-in algorithms, a file for each. The names here are their configs, which can be imported without torch."""

from trouper.algorithms.configs.actor_critics import CrossQConfig, FlashSacConfig, SacConfig, Td3Config, TqcConfig
from trouper.algorithms.configs.base import Retunable, ShapesNetworks
from trouper.algorithms.configs.dqn import DqnConfig
from trouper.algorithms.configs.off_policy import CriticsConfig, OffPolicyConfig
from trouper.algorithms.configs.offline import BcConfig, CqlConfig, DistillConfig, DtConfig, IqlConfig, Td3BcConfig
from trouper.algorithms.configs.on_policy import (
    ActorCriticConfig,
    ImpalaConfig,
    MmdConfig,
    PpgConfig,
    PpoConfig,
    PqnConfig,
)
from trouper.algorithms.configs.teams import MaddpgConfig, QmixConfig, TeamConfig, VdnConfig
from trouper.settings import Count, Fraction, NonNegative, Positive, Schedule, Whole

__all__ = [
    "ActorCriticConfig",
    "BcConfig",
    "Count",
    "CqlConfig",
    "CriticsConfig",
    "CrossQConfig",
    "DistillConfig",
    "DqnConfig",
    "DtConfig",
    "FlashSacConfig",
    "Fraction",
    "ImpalaConfig",
    "IqlConfig",
    "MaddpgConfig",
    "MmdConfig",
    "NonNegative",
    "OffPolicyConfig",
    "Positive",
    "PpgConfig",
    "PpoConfig",
    "PqnConfig",
    "QmixConfig",
    "Retunable",
    "SacConfig",
    "Schedule",
    "ShapesNetworks",
    "Td3BcConfig",
    "Td3Config",
    "TeamConfig",
    "TqcConfig",
    "VdnConfig",
    "Whole",
]
