"""EnvPool's envs."""

import warnings
from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from trouper.envs.faults import refuse_reserved
from trouper.errors import JobError
from trouper.extras import import_extra
from trouper.hints import suggest

_OURS = ("num_envs", "batch_size", "seed", "env_seed", "env_type")


def pool_options(name: str) -> dict[str, Any]:
    """The defaults of one of EnvPool's ids."""
    envpool = import_extra("envpool", "envpool", "env.source envpool", ("env", "source"))
    if name not in (known := envpool.list_all_envs()):
        hint = suggest(name.removeprefix("ALE/"), known)
        if hint and name.startswith("ALE/"):
            hint += (
                " Unlike ALE's, that has no sticky actions, so it is an easier task. For ALE's, add "
                "env.kwargs.repeat_action_probability=0.25, or leave out env.source"
            )
        raise JobError(f"EnvPool has no env {name!r}{hint}", ("env", "id"))
    return dict(envpool.make_spec(name).config._asdict())


class Pool(VectorEnv[Any, Any, Any]):
    """A pool takes its seed when it is built and ignores any later one, so a seeded reset builds a new pool."""

    def __init__(self, name: str, num_envs: int, **kwargs: Any) -> None:
        refuse_reserved(kwargs, _OURS)
        if "reward_clip" in pool_options(name):  # `normalize.reward_clip` does it, after the score is counted
            kwargs["reward_clip"] = False
        self._name, self.num_envs, self.options = name, num_envs, {"num_threads": 1, **kwargs}
        self._pool = self._build(0)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None:
            self._pool.close()
            self._pool = self._build(seed)
        return self._pool.reset()

    def step(self, actions: Any) -> Any:
        return self._pool.step(actions)

    def render(self) -> Any:
        return self._pool.render()

    def close_extras(self, **kwargs: Any) -> None:
        self._pool.close()

    def _build(self, seed: int) -> Any:
        import envpool

        with warnings.catch_warnings(action="ignore"):  # of its own spaces' precision
            pool = envpool.make(self._name, env_type="gymnasium", num_envs=self.num_envs, seed=seed, **self.options)
            self.single_observation_space, self.single_action_space = pool.observation_space, pool.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        return pool
