"""The learner's model: separate policy and value networks, with every normaliser that they depend on."""

import torch
from torch import Tensor, nn

from trouper.maths.moments import Moments
from trouper.networks import distributions
from trouper.networks.mlp import Mlp
from trouper.networks.settings import OBSERVATION_CLIP, VARIANCE_FLOOR, NetworkSettings, NormalizeSettings
from trouper.spaces import Leaf, Ranges, Spaces


class ActorCritic(nn.Module):
    """`ArrayPolicy` computes the same functions from this module's `state_dict`."""

    def __init__(self, spaces: Spaces, network: NetworkSettings, normalize: NormalizeSettings) -> None:
        super().__init__()
        self._inputs = spaces.inputs
        self._normalize = normalize
        sizes = (spaces.features, *network.hidden)
        self.policy = Mlp((*sizes, spaces.action.size), network.activation, last_gain=0.01)
        # A critic that starts at zero adds no noise of its own scale to the statistics of small rewards.
        self.critic = Mlp((*sizes, 1), network.activation, last_gain=0.0)
        continuous = isinstance(spaces.action, Ranges)
        self.log_std = nn.Parameter(torch.full((spaces.action.size,), network.log_std)) if continuous else None
        self._observation_moments = {
            index: Moments(leaf.size)
            for index, leaf in enumerate(self._inputs)
            if normalize.observations and leaf.kind == "real"
        }
        self.observation_moments = nn.ModuleDict({str(i): m for i, m in self._observation_moments.items()})
        self.critic_parameters = list(self.critic.parameters())
        self.policy_parameters = [p for name, p in self.named_parameters() if not name.startswith("critic.")]
        self.value_moments = Moments()
        self.return_moments = Moments()

    def encode(self, observations: dict[str, Tensor]) -> Tensor:
        """Maps raw observations [N, ...] to the networks' inputs [N, features]. Nothing here is learned."""
        parts = [self._encode_leaf(i, leaf, observations[leaf.name]) for i, leaf in enumerate(self._inputs)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _encode_leaf(self, index: int, leaf: Leaf, values: Tensor) -> Tensor:
        values = values.reshape(len(values), leaf.size)
        if leaf.kind == "category":
            ones = values.long() + torch.tensor(leaf.one_hot_offsets)
            return torch.zeros(len(values), leaf.features).scatter_(1, ones, 1.0)
        if leaf.kind == "pixels":
            return values.float() / 255
        if (moments := self._observation_moments.get(index)) is not None:
            # Wider inputs lose their offset before they lose their precision.
            dtype = torch.float32 if values.dtype == torch.float32 else torch.float64
            values = (values.to(dtype) - moments.mean.to(dtype)) / _deviation(moments).to(dtype)
            values = values.clamp_(-OBSERVATION_CLIP, OBSERVATION_CLIP)
        return values.float()

    def score(self, features: Tensor, mask: Tensor | None, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Log-probabilities of `actions`, and the policy's entropies."""
        outputs = self.policy(features)
        if self.log_std is None:
            return distributions.categorical(outputs, mask, actions)
        return distributions.gaussian(outputs, self.log_std, actions)

    def predict(self, features: Tensor) -> Tensor:
        """The critic's outputs [N], in the units of `fit_targets`."""
        outputs: Tensor = self.critic(features)
        return outputs.squeeze(1)

    def to_values(self, predictions: Tensor) -> Tensor:
        """The critic's outputs in the units of the rewards that it learns from."""
        return predictions * self.value_deviation + self.value_moments.mean

    @property
    def value_deviation(self) -> Tensor:
        return _deviation(self.value_moments)

    def fit_targets(self, returns: Tensor, valid: Tensor) -> Tensor:
        """Adds the valid `returns` to the value normaliser, and gives what the critic should output for each."""
        if self._normalize.values:
            self.value_moments.update(returns, valid)
        return (returns - self.value_moments.mean) / self.value_deviation

    def fit_observations(self, observations: dict[str, Tensor], valid: Tensor) -> None:
        """Adds the valid ones of raw observations [N, ...] to the observation normalisers."""
        for index, moments in self._observation_moments.items():
            leaf = self._inputs[index]
            moments.update(observations[leaf.name].reshape(-1, leaf.size), valid)

    def fit_reward_scale(self, running_returns: Tensor, valid: Tensor) -> Tensor:
        """Adds the valid discounted running returns to the reward normaliser, and gives the rewards' divisor."""
        self.return_moments.update(running_returns, valid)
        return _deviation(self.return_moments)


def _deviation(moments: Moments) -> Tensor:
    return (moments.variance + VARIANCE_FLOOR).sqrt()
