"""Datasets that Minari's own code writes."""

import warnings

import minari
import numpy as np
from minari.data_collector import EpisodeBuffer


def collect(name, env, episodes, act=None, **options):
    """Random actions, unless `act` is given."""
    collector = minari.DataCollector(env, **options)
    collector.action_space.seed(0)
    for seed in range(episodes):
        (observation, info), over = collector.reset(seed=seed), False
        while not over:
            action = act(observation, info) if act else collector.action_space.sample()
            observation, _, terminated, truncated, info = collector.step(action)
            over = terminated or truncated
    with warnings.catch_warnings(action="ignore"):  # of the missing author and description
        collector.create_dataset(name)
    return name


def write(name, observation_space, action_space, episodes):
    """Of no env. Each episode is its observations, actions and rewards, and whether it terminated."""
    buffers = []
    for observations, actions, rewards, terminated in episodes:
        last = np.arange(len(rewards)) == len(rewards) - 1
        endings = {"terminations": list(last & terminated), "truncations": list(last & (not terminated))}
        buffers.append(EpisodeBuffer(observations=observations, actions=actions, rewards=list(rewards), **endings))
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(
            name, buffers, observation_space=observation_space, action_space=action_space
        )
    return name


def offline_job(name, dataset, algorithm=(), **keys):
    return {
        "algorithm": {"name": name, "batch_size": 32, **dict(algorithm)},
        "dataset": dataset,
        "network": {"hidden": [32, 32]},
        "resources": {"actors": 0},
        "tracking": {"tensorboard": False},
        "steps": 200,
        **keys,
    }
