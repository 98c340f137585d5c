"""A Gymnasium env that takes a tuple of actions and gives a reward for each, as lbforaging's and rware's do."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium

from trouper.arrays import as_array
from trouper.envs.batch import unpack_reset, unpack_step
from trouper.envs.forms import Adapter, Form, mask_method
from trouper.spaces import MASK_KEY, Mismatch


def has_a_part_for_each_agent(env: Any) -> bool:
    seen, done = env.observation_space, env.action_space
    return (
        isinstance(seen, gymnasium.spaces.Tuple) and isinstance(done, gymnasium.spaces.Tuple) and len(seen) == len(done)
    )


class TupleAgents(Adapter):
    """It follows PettingZoo's parallel protocol, with agents named agent_0, agent_1 and so on."""

    def __init__(self, env: Any) -> None:
        self.inner, self.metadata = env, env.metadata
        self.possible_agents = [f"agent_{index}" for index in range(len(env.action_space))]
        self.agents: list[str] = []
        self._mask_method: Callable[[], Any] | None = None
        self._actions: dict[str, Any] = {}  # One that has ended repeats its last, since the env takes a whole tuple.

    @property
    def form(self) -> Form:
        return Form.PARALLEL

    @property
    def unwrapped(self) -> Any:
        return self.inner.unwrapped

    def observation_space(self, agent: str) -> Any:
        return self.inner.observation_space[self.possible_agents.index(agent)]

    def action_space(self, agent: str) -> Any:
        return self.inner.action_space[self.possible_agents.index(agent)]

    def reset(self, seed: int | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
        observations, info = unpack_reset(self.inner.reset(seed=seed))
        self.agents, self._mask_method = list(self.possible_agents), mask_method(self.inner)
        return self._by_agent("observations", observations), self._infos(info)

    def step(self, actions: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        self._actions |= actions
        result = unpack_step(self.inner.step(tuple(self._actions[agent] for agent in self.possible_agents)))
        rewards, terminated, truncated = map(self._one_each, ("rewards", "terminated", "truncated"), result[1:4])
        self.agents = [agent for agent in self.agents if not (terminated[agent] or truncated[agent])]
        return self._by_agent("observations", result[0]), rewards, terminated, truncated, self._infos(result[4])

    def render(self) -> Any:
        return self.inner.render()

    def close(self) -> None:
        self.inner.close()

    def _one_each(self, name: str, given: Any) -> dict[str, Any]:
        """A single value holds for all of the agents."""
        values = [given] if type(given) is bool else as_array(given).ravel().tolist()
        return dict.fromkeys(self.possible_agents, values[0]) if len(values) == 1 else self._by_agent(name, values)

    def _by_agent(self, name: str, values: Sequence[Any]) -> dict[str, Any]:
        if len(values) != len(self.possible_agents):
            raise Mismatch(f"it gave {len(values)} {name} for its {len(self.possible_agents)} agents")
        return dict(zip(self.possible_agents, values, strict=True))

    def _infos(self, info: dict[str, Any]) -> dict[str, Any]:
        masks = info.get(MASK_KEY)
        if masks is None and self.agents and self._mask_method:
            masks = self._mask_method()
        if masks is None:
            return dict.fromkeys(self.possible_agents, info)
        return {agent: info | {MASK_KEY: mask} for agent, mask in self._by_agent("masks", masks).items()}
