"""MADDPG (Lowe et al., 2017, arXiv:1706.02275).

Each agent has a critic of its own rewards, which sees the state and every agent's action. Its policy follows that
critic's gradient for its own action, with the others' actions as they were played.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trouper import JointTransitions, Metrics, compiled
from trouper.algorithms import MaddpgConfig
from trouper.distributions import Categorical
from trouper.networks import Critics, Inputs, PolicyModel, Target, TeamModel
from trouper.optim import Adam


class Maddpg:
    def __init__(self, model: TeamModel, config: MaddpgConfig) -> None:
        self.model, self.config = model, config
        self.critics = nn.ModuleList(
            Critics(model.central, config.critics, layer_norm=config.layer_norm) for _ in model.agents
        )
        self.target_policies, self.target_critics = Target(model), Target(self.critics)
        self.policy_optimizer = Adam(model, config.lr, **config.adam)
        self.critic_optimizer = Adam(self.critics, config.critic_lr or config.lr, **config.adam)

    @compiled
    def update(self, batch: JointTransitions) -> Metrics:
        """Takes one gradient step for all the critics, and one for all the policies."""
        config, team, policies = self.config, batch.team, self.model.agents
        played = [as_vectors(policy, agent.actions) for policy, agent in zip(policies, batch.agents, strict=True)]
        with torch.no_grad():
            chosen = zip(policies, self.target_policies(batch.next_inputs), strict=True)
            next_actions = joined([as_vectors(policy, own.mode()) for policy, own in chosen], batch.next_acting)

        value_losses, policy_losses, errors, q_values = [], [], [], []
        for i, (policy, agent) in enumerate(zip(policies, batch.agents, strict=True)):
            critics, target_critics = self.critics[i], self.target_critics.network[i]
            assert isinstance(critics, Critics)
            with torch.no_grad():
                targets = agent.rewards + agent.discounts * target_critics(team.next_inputs, next_actions).amin(0)
            values = critics(team.inputs, joined(played, batch.acting))  # [critics, N]
            value_losses.append(agent.mean((values - targets).square().mean(0)))
            errors.append((values - targets).abs().mean(0) * (agent.weights > 0))
            q_values.append(values.mean())

            action, outputs = differentiable_action(policy, agent.inputs)
            values = critics.evaluate(team.inputs, joined([*played[:i], action, *played[i + 1 :]], batch.acting))[0]
            losses = config.output_penalty * outputs.square().mean(1) - values
            policy_losses.append((losses * batch.acting[:, i]).mean())

        value_loss, policy_loss = torch.stack(value_losses).mean(), torch.stack(policy_losses).mean()
        policy_grad_norm = self.policy_optimizer.step(policy_loss)
        grad_norm = self.critic_optimizer.step(value_loss)
        if team.every(config.target_interval):
            self.target_policies.update(config.tau)
            self.target_critics.update(config.tau)
        return {
            "td_errors": torch.stack(errors).mean(0),
            "value_loss": value_loss,
            "policy_loss": policy_loss,
            "q_value": torch.stack(q_values).mean(),
            "grad_norm": grad_norm,
            "policy_grad_norm": policy_grad_norm,
            "lr": self.policy_optimizer.lr,
        }


def differentiable_action(policy: PolicyModel, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Gives an action as critics take it, and the policy's outputs. A Discrete one is a Gumbel-softmax sample."""
    outputs = policy.policy(policy.features(inputs))
    distribution = policy.to_distribution(outputs, inputs.mask)
    if not isinstance(distribution, Categorical):
        return distribution.mode(), outputs
    gumbels = -(-torch.rand_like(outputs).clamp(min=1e-7).log()).log()
    logits = distribution.logits + gumbels
    relaxed = logits.softmax(1)
    return as_vectors(policy, logits.argmax(1)) + relaxed - relaxed.detach(), outputs


def as_vectors(policy: PolicyModel, actions: Tensor) -> Tensor:
    """Makes Discrete actions one-hot."""
    if not policy.is_discrete:
        return actions
    return (actions[:, None] == torch.arange(policy.action_size, device=actions.device)).float()


def joined(actions: Sequence[Tensor], acting: Tensor) -> Tensor:
    """Puts the agents' actions end to end, with zeros for any that doesn't act."""
    return torch.cat([own * acting[:, i, None] for i, own in enumerate(actions)], 1)
