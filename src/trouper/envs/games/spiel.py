"""OpenSpiel's games. An agent sees its information-state tensor, or where a game has none, its observation tensor."""

import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from trouper.actions import Choices
from trouper.agents import Agents
from trouper.arrays import Array, State, Tree
from trouper.envs.batch import Rebuild
from trouper.envs.calls import PastCall
from trouper.envs.games.base import Actions, Games, Hall, Turn
from trouper.envs.quirks import GIVES_MASKS, LATE_MASK
from trouper.errors import JobError
from trouper.extras import import_extra
from trouper.hints import suggest
from trouper.spaces import MASK, MASK_KEY, Leaf, Mismatch, Spaces, mask_leaf

pyspiel: Any = import_extra("pyspiel", "games", "env.source openspiel", ("env", "source"))

_CHANCE, _SIMULTANEOUS, _TERMINAL = (
    int(getattr(pyspiel.PlayerId, name)) for name in ("CHANCE", "SIMULTANEOUS", "TERMINAL")
)
_MOST_NODES = 100_000  # of a game whose exploitability is worked out


def maker(name: str) -> Callable[..., Any]:
    if (short := name.partition("(")[0]) not in (known := pyspiel.registered_names()):
        raise JobError(f"OpenSpiel has no game {short!r}{suggest(short, known)}", ("env", "id"))
    return partial(Spiel, name)


class Spiel:
    def __init__(self, name: str, render_mode: str | None = None, **parameters: Any) -> None:
        self.game = pyspiel.load_game(name, parameters) if parameters else pyspiel.load_game(name)
        kind = self.game.get_type()
        if kind.dynamics == pyspiel.GameType.Dynamics.MEAN_FIELD:
            raise Mismatch("mean-field games are not supported")
        if not (kind.provides_information_state_tensor or kind.provides_observation_tensor):
            raise Mismatch("it gives neither an information-state tensor nor an observation tensor")
        self.sight = "information_state_tensor" if kind.provides_information_state_tensor else "observation_tensor"

    def describe_agents(self) -> Agents:
        action, size = Choices(size=self.game.num_distinct_actions()), getattr(self.game, f"{self.sight}_size")()
        seen = Leaf(name="obs", path=(), kind="real", shape=(size,), dtype="float32")
        spaces, players = (
            Spaces(leaves=(seen, mask_leaf(action, (MASK_KEY,), in_info=True)), action=action),
            self.game.num_players(),
        )
        return Agents(names=tuple(f"player_{i}" for i in range(players)), spaces=(spaces,) * players)

    def games(self, hall: Hall) -> "SpielGames":
        return SpielGames(self, hall)

    def exploitability(self, probabilities: Callable[[int, Tree], Array]) -> float | None:
        """What a best response gains against each player's policy, on average. None for a game that is too large."""
        if (decisions := _decisions(str(self.game))) is None:
            return None
        table = {}
        for player, (keys, observations) in enumerate(decisions):
            for key, legal, row in zip(keys, observations[MASK], probabilities(player, observations), strict=True):
                table[key] = [(action, float(row[action])) for action in np.flatnonzero(legal).tolist()]
        return float(pyspiel.nash_conv(self.game, table)) / len(decisions)

    @property
    def solvable(self) -> bool:
        return _decisions(str(self.game)) is not None


@cache
def _decisions(name: str) -> list[tuple[list[str], Tree]] | None:
    """For each player, the names of its information states, and what it sees in them."""
    game = pyspiel.load_game(name)
    kind, kinds = game.get_type(), pyspiel.GameType
    known_chances = kind.chance_mode != kinds.ChanceMode.SAMPLED_STOCHASTIC
    if not (kind.dynamics == kinds.Dynamics.SEQUENTIAL and known_chances and kind.provides_information_state_tensor):
        return None
    found: list[dict[str, tuple[Any, Any]]] = [{} for _ in range(game.num_players())]
    waiting, nodes = [game.new_initial_state()], 0
    while waiting and kind.provides_information_state_string:
        if (player := (state := waiting.pop()).current_player()) >= 0:
            found[player][state.information_state_string()] = (
                state.information_state_tensor(),
                state.legal_actions_mask(),
            )
        actions = state.legal_actions()
        if (nodes := nodes + len(actions)) > _MOST_NODES:
            return None
        waiting += map(state.child, actions)
    if not all(found):
        return None
    seen = [tuple(zip(*own.values(), strict=True)) for own in found]
    return [
        (list(own), {"obs": np.array(rows, np.float32), MASK: np.array(masks, bool)})
        for own, (rows, masks) in zip(found, seen, strict=True)
    ]


class SpielGames(Games):
    """Chance is drawn from the shard's stream, and a snapshot holds each game's history."""

    def __init__(self, spiel: Spiel, hall: Hall) -> None:
        super().__init__(hall)
        self._game, self._sight = spiel.game, spiel.sight
        self._row = struct.Struct(f"{hall.agents.spaces[0].leaves[0].size}f")  # NumPy is slower to read a list.
        self.quirks[GIVES_MASKS] = LATE_MASK
        self._boards: list[Any] = [None] * self.size
        self._together = [False] * self.size  # where all players move at once
        self._paid = np.zeros(self.acting.shape)  # each agent's return so far
        self._pays_at_the_end = self._game.get_type().reward_model == pyspiel.GameType.RewardModel.TERMINAL

    def start(self, envs: Array) -> None:
        for env in (indices := envs.tolist()):
            self._boards[env] = self._game.new_initial_state()
        self._paid[envs] = 0
        self._look(indices)

    def step(self, actions: Actions) -> Turn:
        chosen, turn = actions[0].reshape(self.acting.shape) * self.acting, self._blank_turn()
        for env, (board, action, together) in enumerate(
            zip(self._boards, chosen.sum(1).tolist(), self._together, strict=True)
        ):
            if together:
                board.apply_actions(chosen[env].tolist())
            else:
                board.apply_action(action)
        over = self._look(list(range(self.size)))
        turn.over[over] = turn.terminated[over] = True
        if paid := over if self._pays_at_the_end else list(range(self.size)):
            returns = np.array([self._boards[env].returns() for env in paid])
            turn.rewards[paid], self._paid[paid] = returns - self._paid[paid], returns
        return turn

    def snapshot(self) -> State:
        boards = [board.serialize() for board in self._boards]
        return {"seeds": dict(self._seeds.bit_generator.state), "boards": boards, "paid": self._paid.copy()}

    def restore(self, snapshot: State, calls: Sequence[PastCall] = ()) -> Rebuild:
        self._seeds.bit_generator.state, self._paid = snapshot["seeds"], np.array(snapshot["paid"])
        try:
            self._boards = [self._game.deserialize_state(text) for text in snapshot["boards"]]
        except (RuntimeError, ValueError, LookupError):
            self.start(np.arange(self.size))
            return Rebuild(np.ones(self.size, bool), "OpenSpiel can't read this game's saved states")
        self._look(list(range(self.size)))
        return Rebuild(np.zeros(self.size, bool), self.why_inexact())

    def why_inexact(self) -> str:
        hidden = self._game.get_type().chance_mode == pyspiel.GameType.ChanceMode.SAMPLED_STOCHASTIC
        return "the game draws its chances from a generator of its own" if hidden else ""

    def close(self) -> None:
        """It holds nothing but memory."""

    def render(self) -> tuple[Any, dict[str, Any]]:
        return None, {}

    def _look(self, envs: list[int]) -> list[int]:
        """Plays on through chance, and reads what the next movers see. Gives the envs that are over."""
        over, movers, masks, seers, sights = [], [], [], [], []
        everyone, count, chance, pack = range(self.count), self.count, self._seeds.random, self._row.pack
        for env in envs:
            board = self._boards[env]
            while (player := board.current_player()) == _CHANCE:
                board.apply_action(pyspiel.sample_action(board.chance_outcomes(), chance())[0])
            self._together[env] = player == _SIMULTANEOUS
            if player == _TERMINAL:
                over.append(env)
                continue
            see = getattr(board, self._sight)
            for each in everyone if player == _SIMULTANEOUS else (player,):
                if 1 in (mask := board.legal_actions_mask(each)):
                    movers.append(env * count + each)
                    masks.append(mask)
            for each in everyone if player == _SIMULTANEOUS or self._central else (player,):
                seers.append(env * count + each)
                sights.append(pack(*see(each)))
        self.acting[envs] = False
        if movers:
            self.acting.flat[movers] = True
            self._observations[0][MASK][movers] = masks
            self._observations[0]["obs"][seers] = np.frombuffer(b"".join(sights), np.float32).reshape(len(seers), -1)
        return over
