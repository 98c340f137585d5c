"""Trains `mappo-warehouse`, and scores it on rware's own env.

A step of rware takes about 0.7 ms, which is four hours for the recipe. So training uses a subclass that gives the same
steps in a tenth of the time. A short run on each must first end with the same weights.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import gymnasium
import judges
import numpy as np
from rware.warehouse import Action, Agent, Direction, Warehouse

import trouper

RECIPE, ENV = "mappo-warehouse", "rware-tiny-4ag-v2"
AGENTS, SHELVES = 0, 1  # the layers of rware's grid
ACTIONS = _, FORWARD, LEFT, RIGHT, TOGGLE_LOAD = list(Action)
EMPTY_CELL = (0, 1, 0, 0, 0, 0, 0)  # any agent, its direction as one-hot, any shelf, and whether that is requested
NO_AGENT = np.float32(EMPTY_CELL[:5])
HEADINGS = list(np.eye(4, dtype=np.float32))
CLOCKWISE = [Direction.UP, Direction.RIGHT, Direction.DOWN, Direction.LEFT]


class QuickWarehouse(Warehouse):
    """Leaves contested cells and an episode's end to rware, and works out all other steps itself."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._floor = np.tile(np.float32(EMPTY_CELL), (self.grid_size[0] + 2, self.grid_size[1] + 2, 1))
        self._cells: np.ndarray | None = None  # what a sensor reads in each cell, with a border; None if outdated

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        self._cells = None
        result = super().reset(seed=seed, options=options)
        for entity in (*self.agents, *self.shelfs):  # NumPy's integers are slow.
            entity.x, entity.y = int(entity.x), int(entity.y)
        return result

    def step(self, actions: Any) -> Any:
        for agent, action in zip(self.agents, actions, strict=True):
            agent.req_action = ACTIONS[action]
        forward = (agent for agent in self.agents if agent.req_action is FORWARD)
        wanted = {agent: cell for agent in forward if (cell := self._next_cell(agent))}
        moves = {agent: cell for agent, cell in wanted.items() if self._has_room(agent, wanted)}
        if len(set(moves.values())) < len(moves) or self._cur_steps + 1 >= self.max_steps:
            self._cells = None
            return super().step(actions)
        self._move(moves)
        for agent in self.agents:
            if agent.req_action is LEFT or agent.req_action is RIGHT:
                agent.dir = CLOCKWISE[(CLOCKWISE.index(agent.dir) + (1 if agent.req_action is RIGHT else -1)) % 4]
                self._cells[agent.y + 1, agent.x + 1, 1:5] = HEADINGS[agent.dir.value]
            elif agent.req_action is TOGGLE_LOAD:
                self._toggle_load(agent)
        self._cur_steps += 1
        rewards = self._deliver()
        return tuple(map(self._make_obs, self.agents)), rewards, False, False, {}

    def _deliver(self) -> list[float]:
        """Pays for each requested shelf at a goal, and requests another in its place."""
        rewards, requests = [0.0] * self.n_agents, self.request_queue
        for x, y in self.goals:
            if (carrier := self._agent_in(x, y)) and carrier.carrying_shelf in requests:
                others = [shelf for shelf in self.shelfs if shelf not in requests]
                requests[requests.index(carrier.carrying_shelf)] = others[self.np_random.choice(len(others))]
                rewards[carrier.id - 1], self._cells = 1.0, None
        return rewards

    def _agent_in(self, x: int, y: int) -> Agent | None:
        number = self.grid.item(AGENTS, y, x)
        return self.agents[number - 1] if number else None

    def _next_cell(self, agent: Agent) -> tuple[int, int] | None:
        """Gives the cell that it tries to enter, unless a wall or a standing shelf is in its way."""
        x, y = agent.req_location(self.grid_size)
        if (x, y) == (agent.x, agent.y):
            return None
        if agent.carrying_shelf and self.grid.item(SHELVES, y, x):
            other = self._agent_in(x, y)
            return (x, y) if other and other.carrying_shelf else None
        return x, y

    def _has_room(self, agent: Agent, wanted: dict[Agent, tuple[int, int]]) -> bool:
        """A queue moves if it leads to an empty cell, and a ring does if it has more than two agents."""
        ahead, length = self._agent_in(*wanted[agent]), 1
        while ahead in wanted and ahead is not agent and length <= len(wanted):
            ahead, length = self._agent_in(*wanted[ahead]), length + 1
        return ahead is None or (ahead is agent and length > 2)

    def _move(self, moves: dict[Agent, tuple[int, int]]) -> None:
        """All leave their cells before any enters one, since a ring of agents moves at once."""
        readings = {agent: self._cells[agent.y + 1, agent.x + 1].copy() for agent in moves}
        for agent in moves:
            self.grid[AGENTS, agent.y, agent.x], self._cells[agent.y + 1, agent.x + 1, :5] = 0, NO_AGENT
            if agent.carrying_shelf:
                self.grid[SHELVES, agent.y, agent.x], self._cells[agent.y + 1, agent.x + 1, 5:] = 0, 0
        for agent, (x, y) in moves.items():
            agent.x, agent.y, self.grid[AGENTS, y, x] = x, y, agent.id
            if shelf := agent.carrying_shelf:
                shelf.x, shelf.y, self.grid[SHELVES, y, x] = x, y, shelf.id
                self._cells[y + 1, x + 1] = readings[agent]
            else:
                self._cells[y + 1, x + 1, :5] = readings[agent][:5]

    def _toggle_load(self, agent: Agent) -> None:
        if not agent.carrying_shelf:
            number = self.grid.item(SHELVES, agent.y, agent.x)
            agent.carrying_shelf = self.shelfs[number - 1] if number else None
        elif not self.highways[agent.y, agent.x]:
            agent.carrying_shelf = None

    def _make_obs(self, agent: Agent) -> np.ndarray:
        if self._cells is None:
            self._cells = self._read_cells()
        x, y, seen = agent.x, agent.y, np.empty(71, np.float32)
        seen[0], seen[1], seen[2], seen[7] = x, y, agent.carrying_shelf is not None, self.highways.item(y, x)
        seen[3:7], seen[8:] = HEADINGS[agent.dir.value], self._cells[y : y + 3, x : x + 3].ravel()
        return seen

    def _read_cells(self) -> np.ndarray:
        cells = self._floor.copy()
        inner = cells[1:-1, 1:-1]
        inner[..., 5] = self.grid[SHELVES] > 0
        for shelf in self.request_queue:
            inner[shelf.y, shelf.x, 6] = 1
        for agent in self.agents:
            inner[agent.y, agent.x, 0], inner[agent.y, agent.x, 1:5] = 1, HEADINGS[agent.dir.value]
        return cells


def make() -> QuickWarehouse:
    return QuickWarehouse(**gymnasium.spec(ENV).kwargs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    options = parser.parse_args()
    print("| Seed | Shelves that the team delivers in an episode |\n|---|---|")
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            plain = [f"seed={seed}", *options.overrides]
            quick, run = [*plain, "env={factory: warehouse:make}"], (options.keep or Path(scratch)) / f"{RECIPE}-{seed}"
            first, second = (
                trouper.train(RECIPE, Path(scratch) / name, overrides=[*keys, "stop.at_step=40k"], progress=False)
                for name, keys in (("plain", plain), ("quick", quick))
            )
            if first.weights_sha256 != second.weights_sha256:
                sys.exit("QuickWarehouse no longer gives the steps of rware's env")
            trouper.train(RECIPE, run, overrides=quick, progress=False)
            print(f"| {seed} | {judges.team_return(run, ENV, episodes=50):.1f} |", flush=True)


if __name__ == "__main__":
    main()
