"""What an algorithm that trains a team learns from: minibatches of joint steps from a replay buffer."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from trouper.batches.transitions import Samples, Transitions
from trouper.experience import MEMORY
from trouper.networks.encoder import Inputs
from trouper.networks.memory import Windows
from trouper.networks.model import Model
from trouper.networks.team_layout import ACTING, LEFT, PRESENT, RESPAWNED, TRUNCATED
from trouper.networks.team_model import TeamModel


class JointTransitions(NamedTuple):
    """N steps of a team of A agents.

    Attributes:
        team: The steps of the team as a whole. Its inputs are the state, and its reward is the agents' mean.
        agents: Each agent's view of the same steps, with its own rewards. Its discount is 0 once it has left.
        acting: [N, A], with 1 where an agent acted. Elsewhere it is 0, and the agent's action means nothing.
        next_acting: The same for the next observations. It has 1 too where only a truncation stops an agent.
    """

    team: Transitions
    agents: tuple[Transitions, ...]
    acting: Tensor
    next_acting: Tensor

    @property
    def inputs(self) -> list[Inputs]:
        """Each agent's, as a `TeamModel` takes them."""
        return [agent.inputs for agent in self.agents]

    @property
    def next_inputs(self) -> list[Inputs]:
        return [agent.next_inputs for agent in self.agents]

    @property
    def weights(self) -> Tensor:
        return self.team.weights

    @property
    def rows(self) -> range:
        return self.team.rows


def joint_transitions(
    samples: Samples, model: TeamModel, prepare: Callable[[Samples, Model], Transitions]
) -> JointTransitions:
    """`prepare` turns one agent's samples into transitions."""
    team, agents = prepare(samples._replace(rewards=samples.rewards[..., 0]), model.central), []
    now, later = team.inputs.parts, team.next_inputs.parts
    for position, policy in enumerate(model.agents):
        own = prepare(_samples_at(position, samples, model), policy)
        # What would have followed an agent's truncation is not known, so that row teaches it nothing.
        is_known = ~now[TRUNCATED][:, position]
        agents.append(
            own._replace(
                inputs=_in_turn(own.inputs, team.inputs, position),
                next_inputs=_in_turn(own.next_inputs, team.inputs, position),
                discounts=own.discounts * ~later[LEFT][:, position],
                weights=own.weights * is_known,
            )
        )
    team = team._replace(rewards=torch.stack([own.rewards for own in agents]).mean(0))
    return JointTransitions(team, tuple(agents), now[ACTING].float(), later[PRESENT].float())


def _samples_at(position: int, joint: Samples, model: TeamModel) -> Samples:
    layout, extras = model.layout, joint.extras
    actions = joint.actions[..., layout.action_columns[position]]
    return joint._replace(
        observations=layout.observations_at(position, joint.observations),
        actions=actions[..., 0].long() if model.agents[position].is_discrete else actions.contiguous(),
        rewards=joint.rewards[..., position],
        next_observations=joint.next_observations and layout.observations_at(position, joint.next_observations),
        extras=extras and extras | {MEMORY: extras[MEMORY][:, model.memory_columns()[position]].contiguous()},
    )


def _in_turn(inputs: Inputs, states: Inputs, position: int) -> Inputs:
    """Makes a recurrent agent's hidden state move as it did on the actor, which is only when the agent acted."""
    own, joint = inputs.sequences, states.sequences
    if not (isinstance(own, Windows) and isinstance(joint, Windows)):
        return inputs
    present, respawned = (joint.parts[name][:, position].reshape(own.fresh.shape) for name in (PRESENT, RESPAWNED))
    return inputs._replace(sequences=own._replace(fresh=own.fresh | respawned, acting=present.contiguous()))
