"""An algorithm of your own: advantage actor-critic, with returns over the whole rollout."""

from typing import Any

import torch

import trouper


class A2c:
    def __init__(self, model: torch.nn.Module, gamma: float, lr: float = 1e-3, entropy_weight: float = 0.0) -> None:
        self.model, self.gamma, self.entropy_weight = model, gamma, entropy_weight
        self.optimiser = torch.optim.Adam(model.parameters(), lr)

    def update(self, rollout: trouper.Rollout) -> dict[str, float]:
        log_probs, entropies, values, next_values = rollout.evaluate()
        with torch.no_grad():
            advantages = rollout.rewards + self.gamma * next_values * ~rollout.terminated - values
            goes_on = ~(rollout.terminated | rollout.truncated)
            for t in reversed(range(len(advantages) - 1)):
                advantages[t] += self.gamma * goes_on[t] * advantages[t + 1]
        value_loss = (values - (values.detach() + advantages)).square()[rollout.valid].mean()
        policy_loss = -(log_probs * advantages + self.entropy_weight * entropies)[rollout.valid].mean()
        self.optimiser.zero_grad()
        (policy_loss + 0.5 * value_loss).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimiser.step()
        return {"policy_loss": policy_loss.item(), "value_loss": value_loss.item()}

    def state_dict(self) -> dict[str, Any]:
        """Whatever later updates depend on, besides the model."""
        return self.optimiser.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimiser.load_state_dict(state)
