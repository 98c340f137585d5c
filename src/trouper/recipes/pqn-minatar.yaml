# PQN plays MinAtar's Breakout. It needs the package minatar.
env: MinAtar/Breakout-v1
algorithm:
  name: pqn
  lr: {start: 1e-3, end: 0}
  epochs: 2
  q_lambda: 0.65
  epsilon: {start: 1, end: 0.01, steps: 600k}
network: {encoder: flat}
rollout: {envs_per_shard: 16}
steps: 5M
