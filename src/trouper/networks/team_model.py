"""The model of an algorithm that trains a team: its agents' policies, and the normalisers of what critics see."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trouper.distributions import Distribution
from trouper.networks.encoder import Encoder, Inputs
from trouper.networks.model import Model
from trouper.networks.policy_model import PolicyModel
from trouper.networks.team_layout import FLAGS, TeamLayout, slices


class TeamModel(nn.Module):
    """Calling it on a list with each agent's `Inputs` gives a list of their distributions.

    Attributes:
        central: What to build `Critics` or a `ValueNetwork` on, for them to see the team's state. Critics take every
            agent's action end to end, with a Discrete one as a one-hot vector.
    """

    def __init__(self, layout: TeamLayout) -> None:
        super().__init__()
        self.layout = layout
        self.policies = nn.ModuleList(PolicyModel(config) for config in layout.policies.values())
        self.central = _CentralModel(layout.central)

    @property
    def agents(self) -> list[PolicyModel]:
        """The policy of each agent. Those that share one have the same object."""
        by_name = self.by_name()
        return [by_name[name] for name in self.layout.played_by]

    @property
    def device(self) -> torch.device:
        return self.central.device

    def forward(self, inputs: Sequence[Inputs]) -> list[Distribution]:
        return [policy(own) for policy, own in zip(self.agents, inputs, strict=True)]

    def new_encoder(self) -> Encoder:
        """Makes a feed-forward module from the `Inputs` of the team's state to features [N, width]."""
        return Encoder(self.central.spaces.inputs, self.central.config).to(self.device)

    def by_name(self) -> dict[str, PolicyModel]:
        policies = (own for own in self.policies if isinstance(own, PolicyModel))
        return dict(zip(self.layout.policies, policies, strict=True))

    def memory_columns(self) -> list[slice]:
        """Says where each agent's hidden state is in the team's."""
        return slices([policy.memory.width if policy.memory else 0 for policy in self.agents])

    def statistics(self) -> list[object]:
        """Gives the parts that a target network shares with it."""
        return [self.layout, self.central, *(part for own in self.by_name().values() for part in own.statistics())]


class _CentralModel(Model):
    """It has no layers. Its inputs carry the agents' flags along, so that they are picked with their rows."""

    def normalize(self, observations: dict[str, Tensor]) -> Inputs:
        return Inputs(super().normalize(observations).parts | {name: observations[name] for name in FLAGS})
