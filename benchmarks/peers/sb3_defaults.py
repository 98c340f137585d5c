"""Trains Stable-Baselines3 with its defaults for so much CPU time, not counting its start, and scores the policy.

Usage: python sb3_defaults.py TASK SEED CPU_SECONDS. The last line of output is {"score": ..., "env_steps": ...}.
Where Trouper picks its own algorithm, this is SAC. Schedules span the CPU time.
"""

import json
import sys
import time
from pathlib import Path

import gymnasium
import torch
from gymnasium import spaces, wrappers
from stable_baselines3 import DQN, PPO, SAC

sys.path.append(str(Path(__file__).parents[1]))
from default_tasks import TASKS, make, score

ALGORITHMS = {"ppo": PPO, "dqn": DQN, "sac": SAC, "auto": SAC}


def adapted(env: gymnasium.Env) -> gymnasium.Env:
    """Flattens what it can't read. Its CNN refuses pictures as small as MiniGrid's and MinAtar's."""
    if isinstance(env.observation_space, spaces.Dict) and "mission" in env.observation_space.spaces:
        env = wrappers.FilterObservation(env, ["image", "direction"])
    if isinstance(env.observation_space, spaces.Discrete):
        return env
    return wrappers.DtypeObservation(wrappers.FlattenObservation(env), "float32")


def main() -> None:
    task, seed, seconds = TASKS[sys.argv[1]], int(sys.argv[2]), float(sys.argv[3])
    torch.set_num_threads(1)

    class Timed(ALGORITHMS[task.algorithm]):
        def _update_current_progress_remaining(self, *_: int) -> None:
            self._current_progress_remaining = max(0, (end - time.process_time()) / seconds)

    model = Timed("MlpPolicy", adapted(make(task.env)), seed=seed, device="cpu")
    end = time.process_time() + seconds
    model.learn(10**12, lambda *_: time.process_time() < end, log_interval=None)
    is_discrete = isinstance(model.action_space, spaces.Discrete)

    def act(seen: object, _mask: object) -> object:
        """Its core algorithms take no mask."""
        action = model.predict(seen, deterministic=True)[0]
        return int(action) if is_discrete else action

    found = score(adapted(make(task.env)), act, task.episodes)
    print("\n" + json.dumps({"score": found, "env_steps": model.num_timesteps}))


if __name__ == "__main__":
    main()
