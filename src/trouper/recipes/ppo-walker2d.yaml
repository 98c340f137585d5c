# PPO teaches Walker2d to walk. It needs the mujoco extra.
env: Walker2d-v5
algorithm:
  name: ppo
  lr: {start: 5e-4, end: 0}
  epochs: 10
  minibatches: 8
network: {log_std: -0.5}
rollout: {shards: 2, envs_per_shard: 8, length: 128}
steps: 1M
