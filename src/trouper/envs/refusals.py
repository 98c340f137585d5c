"""Envs that can't be trained on as they are, and what to do about each."""

from collections.abc import Iterator
from typing import Any

from gymnasium import wrappers
from gymnasium.vector import SyncVectorEnv

from trouper.envs.forms import layers
from trouper.spaces import Mismatch

OLD_GYM = (
    "it is written for the old Gym. Derive it from gymnasium.Env, whose reset gives (observation, info) and whose step "
    "gives five values, or have a factory wrap it in shimmy's GymV21CompatibilityV0 or GymV26CompatibilityV0"
)
_BY_MODULE = {
    "gym.": OLD_GYM,
    "supersuit.vector.": (
        "it is a SuperSuit vector env, which presents agents as separate envs. Give the PettingZoo env itself, without "
        "pettingzoo_env_to_vec_env_v1, concat_vec_envs_v1 or env.batched; its agents then share a policy by default"
    ),
    "stable_baselines3.common.vec_env.": (
        "it is a Stable-Baselines3 VecEnv. Give the single env inside it, and set the number of copies with "
        "rollout.envs_per_shard; normalize.observations and normalize.rewards replace VecNormalize"
    ),
}
_NORMALISERS = {
    (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation): "normalize.observations",
    (wrappers.NormalizeReward, wrappers.vector.NormalizeReward): "normalize.rewards",
}


def refuse_other_protocols(env: Any) -> None:
    """It takes an env or its class."""
    for layer in (env,) if isinstance(env, type) else layers(env):
        for cls in (layer if isinstance(layer, type) else type(layer)).__mro__:
            for start, advice in _BY_MODULE.items():
                # shimmy's adapters hold theirs under another name, so they pass.
                if f"{cls.__module__}.".startswith(start):
                    raise Mismatch(advice)


def running_normaliser(env: Any) -> str:
    """Why a wrapper that keeps running statistics makes the env unfit to train on, if it has one."""
    for layer in _all_layers(env):
        for classes, key in _NORMALISERS.items():
            if isinstance(layer, classes) and layer.update_running_mean:  # type: ignore[attr-defined]
                return (
                    f"it is wrapped in {type(layer).__name__}, whose statistics differ from copy to copy and are not "
                    f"part of the policy, so evaluation would not match training. Remove it, and set {key}: true"
                )
    return ""


def _all_layers(env: Any) -> Iterator[Any]:
    for layer in layers(env):
        yield layer
        if isinstance(layer, SyncVectorEnv):
            yield from layers(layer.envs[0])
