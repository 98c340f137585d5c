"""A small job for each algorithm and extension beyond PPO, IMPALA, SAC, TD3 and DQN."""

from pathlib import Path

import gymnasium as gym
from recordings import collect
from rig import replay_job, small_job, task, toy, train

PENDULUM = {"id": "Pendulum-v1", "kwargs": {"max_episode_steps": 11}}
SPLIT = {"factory": "trouper.recipes.tasks:split_velocity", "kwargs": {"task": "CartPole-v1"}}
BITS = {"factory": "trouper.recipes.tasks:BitFlip", "kwargs": {"bits": 3}}
RND = {"rnd": {"hidden": [8], "updates": 1}}
TRANSFORMER = {"memory": "transformer", "memory_size": 8, "transformer": {"context": 5, "heads": 2}}
SEQUENCES = {"sequence_length": 3, "burn_in": 2, "capacity": 120}
FEW = {"updates_per_step": 0.25}


def recurrent(memory):
    return {"hidden": [16], "memory": memory, "memory_size": 8}


def offline(name, algorithm=(), **keys):
    return replay_job(name, PENDULUM, {"warmup_steps": 0, **FEW, **dict(algorithm)}, dataset="pendulum-v0", **keys)


JOBS = {
    "pqn": small_job(toy("Strict", mask="info", empty_at=4), algorithm={"name": "pqn", "epochs": 1}, exploration=RND),
    "ppg": small_job(
        task("Spot"),
        algorithm={"name": "ppg", "policy_rounds": 3, "auxiliary_epochs": 1},
        network={"encoder": "spatial_softmax"},
    ),
    "mmd": small_job(toy("Strict", mask="info", empty_at=4), algorithm={"name": "mmd"}, network=recurrent("gru")),
    "rpo": small_job(
        PENDULUM, algorithm={"rpo_alpha": 0.5, "epochs": 1}, network=TRANSFORMER, exploration={"noise_correlation": 0.9}
    ),
    "tqc": replay_job("tqc", PENDULUM, {"quantiles": 5}, exploration=RND | {"noise_correlation": 0.9}),
    "crossq": replay_job("crossq", PENDULUM, {"renorm_after": 120}),
    "flashsac": replay_job("flashsac", PENDULUM, {"atoms": 11}),
    "redq and droq": replay_job(
        "sac", PENDULUM, {"critics": 3, "sampled_critics": 2, "policy_value": "mean", "policy_delay": 3, "dropout": 0.1}
    ),
    "rainbow with hindsight": replay_job(
        "dqn", BITS, {"noisy": True, "quantiles": 4}, replay={"hindsight": True, "prioritized": True, "shards": 2}
    ),
    "r2d2 with a teacher": replay_job(
        "dqn",
        SPLIT,
        {"teacher": "teacher"},
        network=recurrent("lstm") | {"critic_only": "velocity"},
        replay=SEQUENCES | {"prioritized": True, "shards": 2},
    ),
    "recurrent sac": replay_job("sac", PENDULUM, network=recurrent("gru"), replay=SEQUENCES),
    "entities": replay_job("dqn", toy("Largest", module="entity_envs", form="stacked") | {"max_entities": 4}),
    "cql": offline("cql"),
    "td3_bc": offline("td3_bc"),
    "dt": offline("dt", {"batch_size": 4}, network={"memory_size": 8, "memory_kwargs": {"context": 4}}),
    "distill": replay_job("distill", SPLIT, {"teacher": "teacher"}, network={"critic_only": "velocity"}),
}


def prepared(name, monkeypatch):
    """Gives a job, once any dataset or teacher that it names is in the working folder."""
    job = JOBS[name]
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path("minari").absolute()))
    if "dataset" in job:
        collect("pendulum-v0", gym.make("Pendulum-v1", max_episode_steps=11), 5)
    if "teacher" in job["algorithm"]:
        train(small_job(SPLIT), "teacher")
    return job
