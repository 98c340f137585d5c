"""Choosing the `ShardBatch` for a vector env."""

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

from trouper.envs.atari import AtariBatch, Games
from trouper.envs.batch import ShardBatch
from trouper.envs.cartpole import CartPoleBatch
from trouper.envs.info_meter import InfoMeter
from trouper.envs.state.keeper import StateKeeper
from trouper.envs.vector import AnyVectorEnv, VectorBatch
from trouper.spaces import Spaces


def adapt(
    env: AnyVectorEnv, spaces: Spaces, seeds: np.random.Generator, meter: InfoMeter | None, keeper: StateKeeper | None
) -> ShardBatch:
    if isinstance(env, Games):
        return AtariBatch(env, spaces, seeds, meter)
    if type(env) is CartPoleVectorEnv and not spaces.has_mask_in_info:
        return CartPoleBatch(env, spaces, seeds, meter)
    return VectorBatch(env, spaces, seeds, meter, keeper)
