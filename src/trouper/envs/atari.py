"""Atari games, in ale-py's native vector env."""

import inspect
from collections.abc import Sequence
from typing import Any
from zlib import crc32

import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorWrapper

from trouper.arrays import Array, State
from trouper.envs.action_log import ActionLog
from trouper.envs.batch import Outcome, Rebuild
from trouper.envs.calls import PastCall
from trouper.envs.faults import refuse_reserved
from trouper.envs.info_meter import InfoMeter
from trouper.envs.vector import VectorBatch
from trouper.spaces import Spaces

_OURS = ("num_envs", "batch_size", "autoreset_mode", "life_loss_info")
_STEPS_BETWEEN_SEEDS = 8000  # A seeded reset costs as much as several hundred steps.


def is_atari(spec: object) -> bool:
    return isinstance(spec, EnvSpec) and spec.entry_point == "ale_py.env:AtariEnv"


class Games(VectorWrapper):
    """With the standard preprocessing. It always gives the game's own rewards and endings."""

    def __init__(self, size: int, options: dict[str, Any], filmed: bool) -> None:
        from ale_py.vector_env import AtariVectorEnv

        self.episodic_life = options.get("episodic_life", False)
        fixed = {"reward_clipping": False, "episodic_life": False, "autoreset_mode": AutoresetMode.SAME_STEP}
        options = {"num_threads": 1, **options, **fixed, "num_envs": size}
        super().__init__(AtariVectorEnv(**options))
        # It can't render, so a twin plays the same games with the screen as its observation.
        screen: dict[str, Any] = {"grayscale": False, "img_height": 210, "img_width": 160, "stack_num": 1}
        self._twin = AtariVectorEnv(**options | screen) if filmed else None
        self._screens: Any = None
        self.metadata = {**self.env.metadata, "render_fps": 60 / options["frameskip"]}

    @staticmethod
    def of(spec: EnvSpec, kwargs: dict[str, Any], size: int, filmed: bool) -> "Games | None":
        """None if the kwargs are for the single env, which has options of its own."""
        from ale_py.vector_env import AtariVectorEnv

        refuse_reserved(kwargs, _OURS)
        # The older ids leave the frame skip to a wrapper, or draw it at random.
        options = {**spec.kwargs, "frameskip": 4, **kwargs}
        known = inspect.signature(AtariVectorEnv).parameters
        return Games(size, options, filmed) if options.keys() <= known.keys() else None

    def reset(self, **options: Any) -> Any:
        if self._twin:
            self._screens = self._twin.reset(**options)[0]
        return self.env.reset(**options)

    def step(self, actions: Any) -> Any:
        if self._twin:
            self._screens = self._twin.step(actions)[0]
        return self.env.step(actions)

    def render(self) -> Any:
        return tuple(self._screens[:, 0])


class AtariBatch(VectorBatch):
    """Each game is given a new seed now and then, as an episode starts. That seed and the actions since rebuild it."""

    def __init__(self, env: Games, spaces: Spaces, seeds: np.random.Generator, meter: InfoMeter | None) -> None:
        super().__init__(env, spaces, seeds, meter)
        self._episodic_life = env.episodic_life
        self._game_seeds, self._ages, self._lives = np.zeros((3, self.size), np.int64)

    def reset(self) -> None:
        self._game_seeds[:] = [self._new_seed() for _ in range(self.size)]
        self._reseed(np.ones(self.size, bool))

    def step(self, actions: Array) -> Outcome:
        self._log.append(actions, needed=int(self._ages.max()))
        lives = self._lives
        outcome = self._advance(actions, self._meter)
        self._ages += 1
        ended = outcome.terminated | outcome.truncated
        if (due := ended & (self._ages >= _STEPS_BETWEEN_SEEDS)).any():
            self._game_seeds[due] = [self._new_seed() for _ in range(np.count_nonzero(due))]
            self._reseed(due)
        if not (self._episodic_life and (lost := (self._lives < lives) & ~ended).any()):
            return outcome
        finals = {name: values[ended | lost] for name, values in self.observations.items()}
        for name, values in (outcome.final_observations or {}).items():
            finals[name][ended[ended | lost]] = values
        return Outcome(outcome.rewards, outcome.terminated | lost, outcome.truncated, finals, lost)

    def snapshot(self) -> State:
        return {
            "seeds": dict(self._seeds.bit_generator.state),
            "game_seeds": self._game_seeds.copy(),
            "ages": self._ages.copy(),
            "checksum": self._screens_checksum(),
            "actions": self._log.latest(int(self._ages.max())),
        }

    def restore(self, snapshot: State, calls: Sequence[PastCall] = ()) -> Rebuild:
        self._seeds.bit_generator.state = snapshot["seeds"]
        ages, actions = snapshot["ages"], snapshot["actions"]
        self._game_seeds[:] = snapshot["game_seeds"]
        self._reseed(np.ones(self.size, bool))
        if ages.max() <= len(actions):
            # The games step together, so each plays on aimlessly until the step at which it was seeded.
            for left in range(ages.max() - 1, -1, -1):
                self._advance(actions[-1 - left], None)
                if (due := ages == left).any():
                    self._reseed(due)
            if self._screens_checksum() == snapshot["checksum"]:
                self._ages[:], self._log = ages, ActionLog(actions)
                return Rebuild(np.zeros(self.size, bool))
        self.reset()
        return Rebuild(np.ones(self.size, bool), "the games could not be replayed from their seeds and actions")

    def _reseed(self, games: Array) -> None:
        options = None if games.all() else {"reset_mask": games}
        seeds: Any = self._game_seeds[games]
        self._observe(*self._env.reset(seed=seeds, options=options))
        self._ages[games] = 0

    def _observe(self, observations: Any, infos: dict[str, Any]) -> None:
        super()._observe(observations, infos)
        self._lives = infos["lives"].copy()

    def _screens_checksum(self) -> int:
        return crc32(self.observations["obs"].data)
