"""Bringing the state of a checkpoint in an earlier format up to the current one."""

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
