"""Critics for off-policy algorithms. Each has an encoder of its own, which sees what the policy doesn't too."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from trouper.networks.bodies import new_network
from trouper.networks.cores import new_core
from trouper.networks.encoder import Encoder, Inputs, features_of
from trouper.networks.mlp import Mlp
from trouper.networks.model import Model
from trouper.networks.settings import PENALTY_DOUBLINGS, RETURN_LIMIT


class _Critic(nn.Module):
    """Beside a recurrent policy it has a core of its own, whose hidden state is blank before a sequence's burn-in."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.encoder = Encoder(model.spaces.inputs, model.config)
        self.memory = new_core(model.config, self.encoder.width)
        self.feature_size = self.memory.features if self.memory else self.encoder.width

    def features(self, inputs: Inputs) -> Tensor:
        return features_of(inputs, self.encoder, self.memory, from_blank=True)


class Critics(_Critic):
    """An ensemble of action-value networks, with the layers that the job's `network` gives a critic.

    Args:
        members: The number of networks.
        outputs: The number of values for each action, such as quantiles. They make a further, last axis.
        layer_norm: Standardises each hidden layer of an MLP.
        batch_norm: Adds batch normalisation, as `network.critic.batch_norm` does.
        dropout: The dropout rate in each hidden layer of an MLP.
    """

    def __init__(
        self,
        model: Model,
        members: int = 2,
        outputs: int | None = None,
        layer_norm: bool = False,
        batch_norm: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(model)
        config, action, body = model.config, model.spaces.action, model.config.network.critic_body
        self._discrete, self._sizes, self._outputs = model.is_discrete, action.sizes, outputs
        inputs, values = self.feature_size, outputs or 1
        inputs, values = (inputs, values * action.size) if self._discrete else (inputs + action.size, values)
        body = replace(body, batch_norm=batch_norm or body.batch_norm, dropout=dropout)
        self.body = new_network(config, body, inputs, values, members=members, layer_norm=layer_norm, may_train=True)
        self.to(model.device)

    def forward(self, inputs: Inputs, actions: Tensor | None = None) -> Tensor:
        """Gives the actions' values, as [members, N]. Without Discrete actions, it gives [members, N, options].

        Several Box actions for each observation, as [K, N, size], give [members, K, N].
        """
        features = self.features(inputs)
        if self._discrete:
            values: Tensor = self.body(features).unflatten(2, (-1, self._outputs or 1))
            if actions is not None:
                values = values.gather(2, actions[:, None, None].expand(len(values), -1, 1, values.shape[3])).squeeze(2)
        elif actions is None:
            raise ValueError("these critics need actions, because the action space is not Discrete")
        elif actions.dim() == 3:
            values = self._of_pairs(features.repeat(len(actions), 1), actions.flatten(0, 1))
            values = values.unflatten(1, actions.shape[:2])
        else:
            values = self._of_pairs(features, actions)
        return values if self._outputs else values.squeeze(-1)

    def evaluate(self, inputs: Inputs, actions: Tensor | None = None) -> Tensor:
        """Calls it in eval mode, as a policy's loss should: with no dropout, and with the running batch statistics."""
        was_training = self.training
        try:
            values: Tensor = self.eval()(inputs, actions)
        finally:
            self.train(was_training)
        return values

    def means(self, outputs: Tensor) -> Tensor:
        """Gives the expected returns for what a call gave. Several outputs for each action count as quantiles."""
        return outputs.mean(-1) if self._outputs else outputs

    def _of_pairs(self, features: Tensor, actions: Tensor) -> Tensor:
        joined = torch.cat([features, self._one_hot_choices(actions)], 1)
        can_skip = isinstance(self.body, Mlp) and not features.requires_grad
        values: Tensor = self.body(joined, constants=features.shape[1]) if can_skip else self.body(joined)
        return values

    def _one_hot_choices(self, actions: Tensor) -> Tensor:
        if not self._sizes:
            return actions
        ones = [actions[:, i, None] == torch.arange(size, device=actions.device) for i, size in enumerate(self._sizes)]
        return torch.cat([*ones, actions[:, len(ones) :]], 1)


class CategoricalCritics(Critics):
    """Critics that give logits for the returns in `support`, which spans those of `normalize.rewards: bounded`.

    It has `atoms` evenly spaced returns. Below them are a few for rare penalties, each twice as low as the next.
    """

    support: Tensor
    _first_logits: Tensor

    def __init__(self, model: Model, members: int = 2, atoms: int = 101, layer_norm: bool = False) -> None:
        super().__init__(model, members, PENALTY_DOUBLINGS + atoms, layer_norm)
        self._spacing = 2 * RETURN_LIMIT / (atoms - 1)
        doublings = torch.arange(PENALTY_DOUBLINGS, 0, -1.0, device=model.device)
        even = torch.linspace(-RETURN_LIMIT, RETURN_LIMIT, atoms, device=model.device)
        support = torch.cat([-RETURN_LIMIT * 2**doublings, even])
        self.register_buffer("support", support, persistent=False)
        # The first distribution is narrow. A wide one would take many updates to shrink, and hide small differences.
        self.register_buffer("_first_logits", -2 * (1 + 10 * support.abs()).log(), persistent=False)

    def forward(self, inputs: Inputs, actions: Tensor | None = None) -> Tensor:
        return super().forward(inputs, actions) + self._first_logits

    def means(self, outputs: Tensor) -> Tensor:
        return (outputs.softmax(-1) * self.support).sum(-1)

    def places(self, returns: Tensor) -> Tensor:
        """Gives each return's index in `support`. Between two atoms it is interpolated linearly."""
        depth = (returns / -RETURN_LIMIT).clamp(min=1)
        doublings = (depth.log() / math.log(2)).floor()
        below = doublings + depth * (doublings * -math.log(2)).exp() - 1
        return PENALTY_DOUBLINGS - below + (returns + RETURN_LIMIT).clamp(min=0) / self._spacing


class ValueNetwork(_Critic):
    """A state-value network, with the layers that the job's `network` gives a critic. It maps `Inputs` to [N]."""

    def __init__(self, model: Model, layer_norm: bool = False) -> None:
        super().__init__(model)
        config = model.config
        self.body = new_network(
            config, config.network.critic_body, self.feature_size, 1, layer_norm=layer_norm, may_train=True
        )
        self.to(model.device)

    def forward(self, inputs: Inputs) -> Tensor:
        values: Tensor = self.body(self.features(inputs))
        return values.squeeze(1)
