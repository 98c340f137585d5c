"""The agents of a multi-agent env, as plain data."""

from functools import cached_property

from trouper.actions import Frozen
from trouper.spaces import Leaf, Spaces
from trouper.weights import Weights

MAIN = "main"
"""The player whose policies a run is for. Only a league has others."""

AVERAGE = "average"
"""The average of the main player's policies over the run, in a league that keeps one."""

STATE = "state"


class Agents(Frozen):
    names: tuple[str, ...]
    spaces: tuple[Spaces, ...]  # of each
    state: tuple[Leaf, ...] = ()  # of the env's `state()`, if it has one

    @cached_property
    def kinds(self) -> tuple[int, ...]:
        """For each agent, the first that has its spaces."""
        dumps = [spaces.model_dump() for spaces in self.spaces]
        return tuple(dumps.index(dump) for dump in dumps)

    @cached_property
    def joined(self) -> dict[str, tuple[int, Leaf]]:
        """Every agent's inputs, with the agent, by the names under which a central critic sees them."""
        return {
            f"{STATE}.{agent}.{leaf.name}": (agent, leaf)
            for agent, own in enumerate(self.spaces)
            for leaf in own.inputs
        }

    def declared(self) -> list[object]:
        """What follows from the env's spaces."""
        return [self.names, [spaces.declared() for spaces in self.spaces], [leaf.declared() for leaf in self.state]]

    def with_central_critic(self, agent: int) -> Spaces:
        """An agent's spaces, and for its critic the env's state, or else all of the agents' observations."""
        named = {leaf.name: leaf for leaf in self.state} or {name: leaf for name, (_, leaf) in self.joined.items()}
        more = (
            Leaf(**leaf.model_dump() | {"name": name, "path": (STATE,), "critic_only": True})
            for name, leaf in named.items()
        )
        return Spaces(leaves=(*self.spaces[agent].leaves, *more), action=self.spaces[agent].action)


def prefix(player: str, policy: str = "") -> str:
    """Of a player's arrays in a version of the weights, or of one of its policies'."""
    return f"{player}/{policy}/" if policy else f"{player}/"


def final_player(weights: Weights) -> str:
    """Gives the player whose policies are evaluated, and are the run's result."""
    return AVERAGE if any(name.startswith(prefix(AVERAGE)) for name, *_ in weights.layout) else MAIN
