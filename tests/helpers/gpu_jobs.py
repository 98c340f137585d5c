"""Small jobs for a GPU, real or pretend."""

from rig import TENSOR_CARTPOLE, TENSOR_PENDULUM, replay_job, small_job, tensor, toy

CUDA = {"resources": {"actors": 0, "device": "cuda"}}
SMALL = {"hidden": [16], "memory_size": 8}
PPO = {"epochs": 2, "minibatches": 2, "lr": {"start": 1e-2, "end": 0}, "clip": {"start": 0.05, "end": 0.3}}
STEERED = {"epochs": 3, "minibatches": 2, "lr": 0.01, "adaptive_kl": 0.002, "target_kl": 0.004, "bounds_weight": 0.1}
OFF = {"updates_per_step": 0.25, "warmup_steps": 16, "lr": {"start": 1e-2, "end": 0}}


def on_policy(env, algorithm, network=(), **keys):
    return small_job(env, 1, 4, 4, steps=80, algorithm=algorithm, network=SMALL | dict(network), **CUDA | keys)


def off_policy(name, env, algorithm=(), **keys):
    sizes = {"shards": 1, "envs": 4, "length": 4, "steps": 80, "network": SMALL}
    return replay_job(name, env, OFF | dict(algorithm), **sizes | CUDA | keys)


SHORT_PENDULUM = {**TENSOR_PENDULUM, "kwargs": {"max_episode_steps": 6}}
JOBS = {
    "ppo": on_policy(TENSOR_CARTPOLE, PPO),
    "steered ppo": on_policy(SHORT_PENDULUM, STEERED, {"log_std": -1}, normalize={"rewards": True}),
    "recurrent ppo": on_policy(tensor("Arcade", nested=True), {**PPO, "epochs": 1}, {"memory": "lstm"}),
    "impala": on_policy(SHORT_PENDULUM, {"name": "impala", "minibatches": 2}, {"memory": "gru"}),
    "sac": off_policy("sac", SHORT_PENDULUM, replay={"prioritized": True, "n_step": 2, "capacity": 48}),
    "td3": off_policy("td3", SHORT_PENDULUM, {"target_interval": 3}),
    "dqn": off_policy("dqn", tensor("Arcade"), {"distributional": {"atoms": 5}, "target_interval": 5}),
    "noisy dqn": off_policy("dqn", tensor("Arcade"), {"noisy": True, "quantiles": 3}, exploration={"rnd": True}),
    "pqn": on_policy(
        TENSOR_CARTPOLE, {"name": "pqn", "epochs": 1}, {"memory": "transformer"}, exploration={"rnd": True}
    ),
    "ppg": on_policy(SHORT_PENDULUM, {"name": "ppg", "epochs": 1, "policy_rounds": 2, "auxiliary_epochs": 1}),
    "mmd": on_policy(tensor("Arcade"), {"name": "mmd"}),
    "tqc": off_policy("tqc", SHORT_PENDULUM, {"quantiles": 3}, exploration={"noise_correlation": 0.5}),
    "flashsac": off_policy("flashsac", SHORT_PENDULUM, {"atoms": 11}),
    "crossq": off_policy("crossq", SHORT_PENDULUM, {"renorm_after": 5}),
}
FROM_THE_HOST = {
    "r2d2": off_policy(
        "dqn",
        toy("Counter", length=3),
        network=SMALL | {"memory": "lstm"},
        replay={"sequence_length": 4, "burn_in": 1},
    ),
    "ppo": on_policy(toy("Counter", "NEXT_STEP"), {**PPO, "minibatches": 1}, {"memory": "gru"}),
    "impala": on_policy(toy("Strict", mask="obs", observations="nested"), {"name": "impala", "minibatches": 2}),
    "dqn": off_policy("dqn", "CartPole-v1", {"distributional": True}, replay={"prioritized": True, "shards": 2}),
}
