# PPO teaches HalfCheetah to run. It needs the mujoco extra.
env: HalfCheetah-v5
algorithm:
  name: ppo
  lr: {start: 5e-4, end: 0}
  gamma: 0.98
  gae_lambda: 0.92
  epochs: 10
  minibatches: 8
network: {log_std: -1}
rollout: {shards: 2, envs_per_shard: 8, length: 128}
steps: 1M
