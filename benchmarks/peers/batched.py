"""The fast batched envs, for the peers that can take one.

Both reset on the step after an ending. The peers train on that filler step and count it, which favours them a little.
"""

from typing import Any

from protocol import Setting


class Batched:
    """envpool under the `envpool` switch; otherwise Gymnasium's own vector env, which for CartPole is NumPy."""

    def __init__(self, env_id: str, count: int, setting: Setting, seed: int = 0, **options: Any) -> None:
        self.count = count
        if setting.has("envpool"):
            import envpool

            self.env = envpool.make_gymnasium(env_id, num_envs=count, seed=seed, **options)
            self.observation_space, self.action_space = self.env.observation_space, self.env.action_space
        else:
            import gymnasium

            self.env = gymnasium.make_vec(env_id, count, **options)
            self.env.reset(seed=seed)
            self.observation_space, self.action_space = self.env.single_observation_space, self.env.single_action_space

    def reset(self) -> Any:
        return self.env.reset()[0]

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any]:
        """Observations, rewards, terminations and truncations."""
        return self.env.step(actions)[:4]
