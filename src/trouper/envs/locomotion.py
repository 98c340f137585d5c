"""The observations, rewards and terminations of Gymnasium's v5 locomotion envs, for many copies at once.

Each is rounded as Gymnasium's own is, so the order of the arithmetic matters, and so do the dtypes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trouper.arrays import Array

Fields = Callable[[str], Array]
"""Gives a field of `MjData`, with a first axis for the copies."""


class Step(NamedTuple):
    observations: Array
    rewards: Array
    is_healthy: Array | None  # None if an episode never terminates


class Task(NamedTuple):
    """Its functions take one copy of the env, for its settings."""

    position: Callable[[Any, Fields], Array]  # along the direction that is rewarded
    outcome: Callable[[Any, Fields, Array, Array], Step]  # from the reward for speed, and the actions
    reads_contacts: bool = False


def _root_position(env: Any, fields: Fields) -> Array:
    return fields("qpos")[:, 0]


def _torso_position(env: Any, fields: Fields) -> Array:
    return fields("xpos")[:, env.data.body(env._main_body).id, 0]


def _centre_of_mass(env: Any, fields: Fields) -> Array:
    masses = env.model.body_mass
    centres: Array = np.array([np.einsum("b,bj->j", masses, own)[0] for own in fields("xipos")]) / masses.sum()
    return centres


def _observe(env: Any, fields: Fields, hidden: int, parts: Sequence[Array]) -> Array:
    """The first `hidden` coordinates place the robot in the world, and are usually left out."""
    positions = fields("qpos")[:, hidden if env._exclude_current_positions_from_observation else 0 :]
    return np.concatenate([positions, *(part.reshape(len(part), -1) for part in parts)], 1)


def _squares(values: Array) -> Array:
    sums: Array = np.add.reduce(np.square(values.reshape(len(values), -1)), 1)
    return sums


def _within(values: Array, limits: Sequence[float]) -> Array:
    return (limits[0] < values) & (values < limits[1])


def _never_falling(hidden: int, env: Any, fields: Fields, forward: Array, actions: Array) -> Step:
    """HalfCheetah and Swimmer differ only in how many coordinates are `hidden`."""
    rewards = forward - env._ctrl_cost_weight * _squares(actions)
    return Step(_observe(env, fields, hidden, [fields("qvel")]), rewards, None)


def _walker(env: Any, fields: Fields, forward: Array, actions: Array, is_steady: Array | bool = True) -> Step:
    qpos = fields("qpos")
    is_healthy = _within(qpos[:, 1], env._healthy_z_range) & _within(qpos[:, 2], env._healthy_angle_range) & is_steady
    rewards = forward + is_healthy * env._healthy_reward - env._ctrl_cost_weight * _squares(actions)
    return Step(_observe(env, fields, 1, [fields("qvel").clip(-10, 10)]), rewards, is_healthy)


def _hopper(env: Any, fields: Fields, forward: Array, actions: Array) -> Step:
    state = np.concatenate([fields("qpos")[:, 2:], fields("qvel")], 1)
    return _walker(env, fields, forward, actions, np.asarray(_within(state, env._healthy_state_range).all(1)))


def _ant(env: Any, fields: Fields, forward: Array, actions: Array) -> Step:
    qpos, qvel, (low, high) = fields("qpos"), fields("qvel"), env._healthy_z_range
    is_healthy = np.isfinite(qpos).all(1) & np.isfinite(qvel).all(1) & (low <= qpos[:, 2]) & (qpos[:, 2] <= high)
    forces = fields("cfrc_ext").clip(*env._contact_force_range)
    costs = env._ctrl_cost_weight * _squares(actions) + env._contact_cost_weight * _squares(forces)
    parts = [qvel, forces[:, 1:]] if env._include_cfrc_ext_in_observation else [qvel]
    return Step(_observe(env, fields, 2, parts), forward + is_healthy * env._healthy_reward - costs, is_healthy)


def _humanoid(env: Any, fields: Fields, forward: Array, actions: Array) -> Step:
    is_healthy = _within(fields("qpos")[:, 2], env._healthy_z_range)
    impacts = (env._contact_cost_weight * _squares(fields("cfrc_ext"))).clip(*env._contact_cost_range)
    costs = env._ctrl_cost_weight * _squares(fields("ctrl")) + impacts
    starts = {"cinert": 1, "cvel": 1, "qfrc_actuator": 6, "cfrc_ext": 1}
    shown = [name for name in starts if getattr(env, f"_include_{name}_in_observation") is True]
    observations = _observe(env, fields, 2, [fields("qvel"), *(fields(name)[:, starts[name] :] for name in shown)])
    return Step(observations, forward + is_healthy * env._healthy_reward - costs, is_healthy)


TASKS = {
    "gymnasium.envs.mujoco.half_cheetah_v5": Task(_root_position, partial(_never_falling, 1)),
    "gymnasium.envs.mujoco.swimmer_v5": Task(_root_position, partial(_never_falling, 2)),
    "gymnasium.envs.mujoco.walker2d_v5": Task(_root_position, _walker),
    "gymnasium.envs.mujoco.hopper_v5": Task(_root_position, _hopper),
    "gymnasium.envs.mujoco.ant_v5": Task(_torso_position, _ant, reads_contacts=True),
    "gymnasium.envs.mujoco.humanoid_v5": Task(_centre_of_mass, _humanoid, reads_contacts=True),
}
"""By the module of the env's class."""
