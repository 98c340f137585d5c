# PPO teaches Hopper to hop. It needs the mujoco extra.
env: Hopper-v5
algorithm:
  name: ppo
  lr: {start: 5e-4, end: 0}
  gamma: 0.995  # Any higher, and some seeds settle for standing still.
  epochs: 10
  minibatches: 8
network: {log_std: -0.5}
rollout: {shards: 2, envs_per_shard: 8, length: 128}
steps: 1M
