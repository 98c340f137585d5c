"""The Decision Transformer (Chen et al., 2021, arXiv:2106.01345).

It learns which action followed each history, given the return that the episode went on to earn. Asked for a high
return, it then acts as the dataset's best episodes did.

Three things differ from the paper. A step is one token, of its observation and return-to-go, with no action. As it
acts, the return-to-go falls by the rewards that a small network predicts. So it acts on observations alone, as every
policy and exported graph does. And the return-to-go is divided by the steps that are left, in place of an embedding of
the timestep, from which it would learn the actions that an expert takes late in an episode instead of why it does.
"""

import torch
from torch import Tensor, nn

from trouper import Metrics, Transitions, compiled, mean_over_learners
from trouper.algorithms import DtConfig
from trouper.losses import imitation_loss
from trouper.networks import Mlp, PolicyModel, Transformer
from trouper.optim import Adam


class DecisionTransformer(nn.Module):
    """The policy's recurrent core. Its hidden state is the last `context` tokens, which are zeros before the first."""

    target_return: Tensor
    return_range: Tensor
    longest_episode: Tensor

    def __init__(self, inputs: int, size: int, context: int = 20, layers: int = 2, heads: int = 4) -> None:
        super().__init__()
        self.token_shape = context, inputs + 2  # the features, the return-to-go, and the step's number from 1
        self.transformer = Transformer(inputs + 1, size, context, layers, heads)
        self.reward_model = Mlp((2 * inputs, size, size, 1))
        self.register_buffer("target_return", torch.tensor(-1e30))
        self.register_buffer("return_range", torch.zeros(2))
        self.register_buffer("longest_episode", torch.ones(()))

    def initial_state(self) -> Tensor:
        return self.return_range.new_zeros(self.token_shape).flatten()

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        tokens = state.reshape(-1, *self.token_shape)
        last_x, last_return, last_number = tokens[:, -1, :-2], tokens[:, -1, -2], tokens[:, -1, -1]
        return_to_go = torch.where(last_number > 0, last_return - self.rewards(last_x, x), self.target_return)
        # It has learned nothing of returns beyond the dataset's.
        return_to_go = return_to_go.maximum(self.return_range[0]).minimum(self.return_range[1])
        token = torch.cat([x, return_to_go[:, None], last_number[:, None] + 1], 1)
        tokens = torch.cat([tokens[:, 1:], token[:, None]], 1)
        return self(tokens)[:, -1], tokens.flatten(1)

    def forward(self, tokens: Tensor) -> Tensor:
        """Maps tokens [N, length, inputs + 2] to [N, length, size]. None attends to another episode's."""
        x, returns, numbers = tokens[:, :, :-2], tokens[:, :, -2:-1], tokens[:, :, -1]
        fresh = (numbers == 1) | (numbers != numbers.roll(1, 1) + 1)
        steps_left = (self.longest_episode + 1 - numbers[:, :, None]).clamp(min=1)
        rates = returns / (steps_left * self.reward_scale)
        compressed = rates.sign() * (1 + rates.abs()).log()  # A late reward would otherwise make them very large.
        outputs: Tensor = self.transformer(torch.cat([x, 4 * compressed], 2), fresh)
        return outputs

    def rewards(self, x: Tensor, next_x: Tensor) -> Tensor:
        predictions: Tensor = self.reward_model(torch.cat([x, next_x], 1)).squeeze(1)
        return predictions * self.reward_scale

    @property
    def return_scale(self) -> Tensor:
        return self.return_range.abs().max().clamp(min=1e-8)

    @property
    def reward_scale(self) -> Tensor:
        return self.return_scale / self.longest_episode


class Dt:
    def __init__(self, model: PolicyModel, config: DtConfig) -> None:
        self.model, self.config = model, config
        self.policy_optimizer = Adam(model, config.lr, **config.adam)

    @compiled
    def update(self, batch: Transitions) -> Metrics:
        """Takes one gradient step. With prioritised replay, a sample's loss sets its priority."""
        model, core = self.model, self.model.own_core
        assert batch.returns_to_go is not None
        assert batch.timesteps is not None
        self.fit_ranges(batch.returns_to_go, batch.timesteps)

        x = model.encoder(batch.inputs)
        tokens = torch.cat([x, batch.returns_to_go[:, None], batch.timesteps[:, None] + 1], 1)
        outputs = core(tokens.unflatten(0, (-1, batch.sequence_length))).flatten(0, 1)
        policy = model.to_distribution(model.policy(torch.cat([x, outputs], 1)), batch.inputs.mask)
        losses = imitation_loss(policy, batch.actions)
        policy_loss = batch.mean(losses)

        with torch.no_grad():
            next_x = model.encoder(batch.next_inputs)
        errors = (core.rewards(x.detach(), next_x) - batch.rewards) / core.reward_scale
        reward_loss = batch.mean(errors.square() * (batch.discounts > 0))  # No step follows a termination.
        return {
            "td_errors": losses,
            "policy_loss": policy_loss,
            "reward_loss": reward_loss,
            "policy_grad_norm": self.policy_optimizer.step(
                policy_loss + reward_loss / reward_loss.detach().clamp(min=1)
            ),
            "lr": self.policy_optimizer.lr,
        }

    def fit_ranges(self, returns_to_go: Tensor, timesteps: Tensor) -> None:
        """Widens the core's ranges to those of a minibatch, and sets the return that it will be asked for."""
        core = self.model.own_core
        lowest, highest = mean_over_learners(torch.stack([returns_to_go.min(), returns_to_go.max()]))
        core.return_range.copy_(
            torch.stack([core.return_range[0].minimum(lowest), core.return_range[1].maximum(highest)])
        )
        core.longest_episode.copy_(core.longest_episode.maximum(mean_over_learners(timesteps.max() + 1)))
        if self.config.target_return == "auto":
            best = mean_over_learners(torch.where(timesteps == 0, returns_to_go, core.return_range[0]).max())
            core.target_return.copy_(core.target_return.maximum(best))
        else:
            core.target_return.copy_(self.config.target_return / self.model.reward_divisor)
