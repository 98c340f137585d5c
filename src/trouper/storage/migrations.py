"""Bringing the state of a checkpoint in an earlier format up to the current one."""

import re
from typing import Any

import numpy as np

from trouper.arrays import Array, State


def from_version_1(state: State) -> State:
    """Version 1 saved no env's state. It rebuilt a single env from its episode's seed, which makes a short history."""
    for shard in state["shards"]:
        shard = (shard or {}).get("live", shard) or {}  # A dataset's shard holds the one that steps envs.
        envs, games = shard.get("envs", {}), shard.get("games", {})
        if "episode_seeds" in envs:
            shard["envs"] = _histories(envs["episode_seeds"], envs["ages"], envs["checksums"], envs)
        elif "age" in envs:
            envs["saved"] = None
        elif "episodes" in games:
            seeds, ages, checksums = games["episodes"]
            shard["games"] = _histories(seeds, ages, checksums, games)
    return state


def _histories(seeds: Array, ages: Array, checksums: Array, old: State) -> State:
    zeros = np.zeros_like(seeds)
    numbers = np.array([seeds, zeros, zeros, ages, checksums])
    return {"histories": numbers, "states": [None] * len(zeros), "actions": old["actions"]}


def from_version_2(state: State) -> State:
    """Up to version 2, each built-in algorithm laid its state out in its own way. It is now that of its attributes."""
    learner = state["learner"]
    for own in learner["policies"].values() if "policies" in learner else [learner]:
        old = own["algorithm"]
        if "own" in old:
            own["algorithm"] = {"own": old["own"], "attributes": {}}
        else:
            own["algorithm"] = {"attributes": _attributes(old, is_off_policy="updates" in own)}
        own["algorithm"] |= {"model": {"layers": {}, "learning": {}}, "lost": []}
    return state


def _attributes(old: State, is_off_policy: bool) -> State:
    is_actor_critic = is_off_policy and "target" not in old
    objects = {"policy_optimizer" if is_actor_critic else "optimizer": old["optimiser"]}
    if critics := old.get("critics"):
        objects["critics"], objects["target_critics"] = (_renamed(critics[key], "body") for key in ("online", "target"))
        objects["critic_optimizer"] = critics["optimiser"]
    if value := old.get("value"):
        objects["value_network"], objects["value_optimizer"] = _renamed(value["network"], "body"), value["optimiser"]
    if magnet := old.get("magnet"):
        updated_at = -np.inf if magnet["followed_at"] is None else magnet["followed_at"]
        objects["magnet"] = {"parameters": magnet["parameters"], "updated_at": np.array(updated_at, np.float64)}
    objects |= {name: _renamed(old[name], "policy") for name in ("target", "target_policy") if name in old}
    names = {"lr": "adaptive_lr", "log_temperature": "log_temperature"}
    numbers = {name: _encoded(np.array(old[key], np.float32)) for key, name in names.items() if key in old}
    return numbers | {name: ["object", _encoded(own)] for name, own in objects.items()}


def _renamed(arrays: State, network: str) -> State:
    return {re.sub(r"^mlp\.", f"{network}.", name): array for name, array in arrays.items()}


def _encoded(value: Any) -> list[Any]:
    """Gives nested arrays as `learner/state_encoding.py` holds nested tensors."""
    if isinstance(value, dict):
        return ["dict", [[["value", name], _encoded(inner)] for name, inner in value.items()]]
    return ["list", list(map(_encoded, value))] if isinstance(value, list) else ["tensor", value]
