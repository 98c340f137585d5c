"""Models, bodies, critics and target networks. docs/parts.md describes them."""

from typing import TYPE_CHECKING

from trouper.exports import exported_lazily

if TYPE_CHECKING:
    from trouper.networks.actor_critic import ActorCritic, Prediction
    from trouper.networks.bodies import BatchNorm, Residual
    from trouper.networks.critics import CategoricalCritics, Critics, ValueNetwork
    from trouper.networks.encoder import Inputs
    from trouper.networks.mlp import Mlp
    from trouper.networks.policy_model import PolicyModel
    from trouper.networks.targets import PolicyAverage, Target
    from trouper.networks.teacher import Teacher
    from trouper.networks.team_model import TeamModel
    from trouper.networks.transformer import Transformer

__all__ = [
    "ActorCritic",
    "BatchNorm",
    "CategoricalCritics",
    "Critics",
    "Inputs",
    "Mlp",
    "PolicyAverage",
    "PolicyModel",
    "Prediction",
    "Residual",
    "Target",
    "Teacher",
    "TeamModel",
    "Transformer",
    "ValueNetwork",
]

__getattr__ = exported_lazily(
    __name__,
    {
        "networks.actor_critic": ["ActorCritic", "Prediction"],
        "networks.bodies": ["BatchNorm", "Residual"],
        "networks.critics": ["CategoricalCritics", "Critics", "ValueNetwork"],
        "networks.encoder": ["Inputs"],
        "networks.mlp": ["Mlp"],
        "networks.policy_model": ["PolicyModel"],
        "networks.targets": ["PolicyAverage", "Target"],
        "networks.teacher": ["Teacher"],
        "networks.team_model": ["TeamModel"],
        "networks.transformer": ["Transformer"],
    },
)
