"""Outside measures of a trained run. They use only `load_policy`, and the simulators themselves."""

from collections.abc import Callable
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import yaml

import trouper


def job_of(run: Path) -> dict[str, Any]:
    return yaml.safe_load((run / "job.yaml").read_text())


def lost_lines(run: Path) -> float:
    """In how many ways the greedy policy can be beaten at tic-tac-toe, from either seat."""
    import pettingzoo

    policy, env = trouper.load_policy(run), pettingzoo.make("aec", "classic/tictactoe-v3")

    def losses(seat: int, moves: tuple[int, ...]) -> int:
        env.reset()
        for move in moves:
            env.step(move)
        if any(env.terminations.values()):
            return int(env.rewards[env.possible_agents[seat]] < 0)
        seen = env.last()[0]
        replies = [policy.act(seen)] if len(moves) % 2 == seat else np.flatnonzero(seen["action_mask"]).tolist()
        return sum(losses(seat, (*moves, move)) for move in replies)

    return losses(0, ()) + losses(1, ())


def exploitability(run: Path) -> float:
    import pyspiel
    from open_spiel.python import policy as policies
    from open_spiel.python.algorithms import exploitability

    policy, game = trouper.load_policy(run), pyspiel.load_game(job_of(run)["env"]["id"])

    def chances(state: Any) -> dict[int, float]:
        found = policy.probabilities(state.information_state_tensor(), mask=state.legal_actions_mask())
        return {action: found[action] for action in state.legal_actions()}

    return float(exploitability.exploitability(game, policies.tabular_policy_from_callable(game, chances)))


def pong_wins(run: Path, games: int = 400) -> float:
    """Of the greedy policy against the tracker, from both ends. An unfinished game is not a win."""
    import torch

    from trouper.envs.tensor.pong import Pong, track

    torch.manual_seed(0)
    policy, wins = trouper.load_policy(run), 0
    for own, other in permutations(Pong.possible_agents):
        env, totals, playing = Pong(games // 2), torch.zeros(games // 2), torch.ones(games // 2, dtype=torch.bool)
        seen, _ = env.reset()
        while playing.any():
            actions = {
                name: torch.tensor(
                    [act(row) if live else 1 for row, live in zip(seen[name].numpy(), playing, strict=True)]
                )
                for name, act in ((own, policy.act), (other, track))
            }
            seen, rewards, terminated, truncated, _ = env.step(actions)
            totals += rewards[own]
            wins += int((playing & terminated & (totals > 0)).sum())
            playing &= ~(terminated | truncated)
    return wins / games


def score_against_mcts(run: Path, games: int = 200) -> float:
    """Of the greedy policy at Connect Four, over both seats, against 100 simulations. A draw is a half."""
    import pyspiel

    policy, game, total = trouper.load_policy(run), pyspiel.load_game("connect_four"), 0.0
    for number in range(games):
        bot = pyspiel.MCTSBot(game, pyspiel.RandomRolloutEvaluator(1, number), 2, 100, 1000, True, number, False)
        state = game.new_initial_state()
        while not state.is_terminal():
            own = state.current_player() == number % 2
            state.apply_action(
                policy.act(state.observation_tensor(), state.legal_actions_mask()) if own else bot.step(state)
            )
        total += (state.returns()[number % 2] + 1) / 2
    return total / games


def two_step_return(run: Path) -> float:
    """Of the greedy policies in the QMIX paper's game, worked out from its payoffs."""
    first, second = (trouper.load_policy(run, f"agent_{number}") for number in (0, 1))
    return [[0, 1], [1, 8]][first.act(2)][second.act(2)] if first.act(0) else 7


def team_return(run: Path, env_id: str = "", episodes: int = 300) -> float:
    """The sum over the agents, who sample their actions. In level-based foraging, all of the food is worth 1."""
    import gymnasium

    env_id = env_id or job_of(run)["env"]["id"]
    package = "rware" if env_id.startswith("rware") else "lbforaging"
    policy, total = trouper.load_policy(run, seed=0), 0.0
    env = gymnasium.make(f"{package}:{env_id}", disable_env_checker=True)
    for seed in range(episodes):
        (seen, _), ended = env.reset(seed=seed), False
        while not ended:
            seen, rewards, terminated, truncated, _ = env.step([policy.act(own, deterministic=False) for own in seen])
            total, ended = total + sum(rewards), terminated or truncated
    return total / episodes


Chooser = Callable[[np.ndarray], list[Any]]  # from the three agents' observations to their actions


def gap_closed(run: Path, episodes: int = 300) -> float:
    """On simple_spread, from random play (0) to a script that sends each agent to its assigned landmark (1).

    The script takes the assignment with the least total distance, anew at each step.
    """
    policy, env = trouper.load_policy(run), job_of(run)["env"]
    generator, in_vmas = np.random.default_rng(0), env["source"] == "vmas"

    def scripted(seen: np.ndarray) -> list[Any]:
        speeds, offsets = seen[:, 2:4] if in_vmas else seen[:, :2], seen[:, 4:10].reshape(3, 3, 2)
        order = min(permutations(range(3)), key=lambda order: np.linalg.norm(offsets[range(3), order], axis=1).sum())
        pushes = offsets[range(3), order] - 0.25 * speeds
        if in_vmas:
            return list((10 * pushes).clip(-1, 1))
        return [int(np.argmax([0.03, -x, x, -y, y])) for x, y in pushes]

    def aimless(seen: np.ndarray) -> list[Any]:
        return list(generator.uniform(-1, 1, (3, 2))) if in_vmas else generator.integers(5, size=3).tolist()

    play = _vmas_return if in_vmas else _mpe_return
    choosers = lambda seen: [policy.act(row) for row in seen], aimless, scripted
    own, low, high = (play(choose, env["kwargs"], episodes) for choose in choosers)
    return (own - low) / (high - low)


def _mpe_return(choose: Chooser, kwargs: dict[str, Any], episodes: int) -> float:
    import mpe2  # noqa: F401
    import pettingzoo

    env, total = pettingzoo.make("parallel", "mpe/simple_spread-v4", **kwargs), 0.0
    for seed in range(episodes):
        seen, _ = env.reset(seed=seed)
        while env.agents:
            seen, rewards, *_ = env.step(dict(zip(env.agents, choose(np.array(list(seen.values()))), strict=True)))
            total += np.mean(list(rewards.values()))
    return total / episodes


def _vmas_return(choose: Chooser, kwargs: dict[str, Any], episodes: int) -> float:
    import torch
    import vmas

    env, total = vmas.make_env("simple_spread", episodes, **kwargs), 0.0
    seen = env.reset(seed=0)
    for _ in range(kwargs["max_steps"]):
        actions = np.array([choose(rows) for rows in torch.stack(seen, 1).numpy()], np.float32)
        seen, rewards, *_ = env.step(list(torch.tensor(actions).unbind(1)))
        total += float(torch.stack(rewards).mean())
    return total
