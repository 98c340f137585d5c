"""TD7 (Fujimoto et al., 2023, arXiv:2306.02451), as an algorithm of the user's, for control.py's comparison.

It is TD3 whose actor and critics also see learned embeddings of the state and the action, with loss-adjusted
priorities and clipped targets. It has none of the paper's checkpoints of the policy.
"""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from trouper import Metrics, Transitions, compiled
from trouper.algorithms import Schedule, Td3Config
from trouper.networks import Mlp, PolicyModel, Target
from trouper.optim import Adam

WIDTH = 256


def unit_size(x: Tensor) -> Tensor:
    return x / x.abs().mean(-1, keepdim=True).clamp(min=1e-8)


class ActorBody(nn.Module):
    """It holds a frozen copy of the states' embedding, since actors get only the policy's weights."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.embedding = Mlp((inputs, WIDTH, WIDTH, WIDTH), "elu").requires_grad_(False)
        self.first, self.rest = Mlp((inputs, WIDTH)), Mlp((2 * WIDTH, WIDTH, WIDTH))

    def forward(self, states: Tensor) -> Tensor:
        return self.rest(torch.cat([unit_size(self.first(states)), unit_size(self.embedding(states))], 1)).relu()


class Embeddings(nn.Module):
    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__()
        self.of_state = Mlp((inputs, WIDTH, WIDTH, WIDTH), "elu")
        self.of_step = Mlp((WIDTH + actions, WIDTH, WIDTH, WIDTH), "elu")

    def forward(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the states' embeddings, and its prediction of the next ones."""
        embedded = unit_size(self.of_state(states))
        return embedded, self.of_step(torch.cat([embedded, actions], 1))


class Critic(nn.Module):
    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.first, self.rest = Mlp((inputs, WIDTH)), Mlp((3 * WIDTH, WIDTH, WIDTH, 1), "elu")

    def forward(self, steps: Tensor, embedded: Tensor) -> Tensor:
        return self.rest(torch.cat([unit_size(self.first(steps)), embedded], 1)).squeeze(1)


class TwoCritics(nn.ModuleList):
    def forward(self, states: Tensor, actions: Tensor, embeddings: Target) -> Tensor:
        steps, embedded = torch.cat([states, actions], 1), torch.cat(embeddings(states, actions), 1)
        return torch.stack([critic(steps, embedded) for critic in self])


class Td7Config(Td3Config):
    section_defaults: ClassVar[dict[str, dict[str, Any]]] = Td3Config.section_defaults | {
        "network": {"actor": {"body": "td7:ActorBody"}},
        "normalize": {"values": False, "observations": False},
        "replay": {"prioritized": True, "alpha": 0.4, "beta": 0},
    }

    lr: Schedule = Schedule(start=3e-4, end=3e-4)
    target_interval: int = 250


class Td7:
    def __init__(self, model: PolicyModel, config: Td7Config) -> None:
        self.model, self.config = model, config
        self.body = next(module for module in model.modules() if isinstance(module, ActorBody))
        self.embeddings = Embeddings(model.feature_size, model.action_size).to(model.device)
        self.fixed = Target(self.embeddings)
        self.older = Target(self.fixed.network)
        self.share_embedding()
        self.q = TwoCritics(Critic(model.feature_size + model.action_size) for _ in range(2)).to(model.device)
        self.target_policy, self.target_q = Target(model), Target(self.q)
        self.optimizers = [Adam(network, config.lr) for network in (self.embeddings, self.q, model)]
        self.seen = torch.tensor([math.inf, -math.inf], device=model.device)  # the lowest and the highest target
        self.limits = torch.zeros(2, device=model.device)

    @compiled
    def update(self, batch: Transitions) -> Metrics:
        config, states, next_states = self.config, batch.inputs.flat, batch.next_inputs.flat
        of_embeddings, of_critics, of_policy = self.optimizers
        with torch.no_grad():
            next_embedded = unit_size(self.embeddings.of_state(next_states))
            noise = config.target_noise * batch.randn(self.model.action_size)
            noise = noise.clamp(-config.target_noise_clip, config.target_noise_clip)
            next_actions = (self.target_policy(batch.next_inputs).mode() + noise).clamp(-1, 1)
            next_values = self.target_q(next_states, next_actions, self.older).amin(0)
            targets = batch.rewards + batch.discounts * next_values.clamp(self.limits[0], self.limits[1])
            self.seen.copy_(torch.stack([self.seen[0].minimum(targets.amin()), self.seen[1].maximum(targets.amax())]))
        of_embeddings.step((self.embeddings(states, batch.actions)[1] - next_embedded).square().mean())

        values = self.q(states, batch.actions, self.fixed)
        errors = (values - targets).abs()
        of_critics.step(value_loss := torch.where(errors < 1, errors.square() / 2, errors).sum(0).mean())
        if batch.every(config.policy_delay):
            of_policy.step(-self.q(states, self.model(batch.inputs).mode(), self.fixed).mean())
        if batch.every(config.target_interval):
            for target in (self.target_policy, self.target_q, self.older, self.fixed):
                target.update(1.0)
            self.share_embedding()
            self.limits.copy_(self.seen)
        return {"td_errors": errors.amax(0).clamp(min=1), "value_loss": value_loss, "q_value": values.mean()}

    @torch.no_grad()
    def share_embedding(self) -> None:
        for own, fixed in zip(self.body.embedding.parameters(), self.fixed.network.of_state.parameters(), strict=True):
            own.copy_(fixed)
