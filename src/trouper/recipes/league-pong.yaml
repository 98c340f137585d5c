# A league learns the built-in Pong, without ever meeting its scripted opponent.
env: {source: tensor, id: Pong-v0}
league: {scheme: alphastar, snapshot_every_steps: 250k, exploiter_timeout_steps: 1.5M, opponents: 2}
algorithm:
  name: ppo
  lr: {start: 2e-3, end: 0}
  gamma: 0.98
  entropy_weight: 0.01
  epochs: 2
rollout: {shards: 2, envs_per_shard: 256, length: 32}
steps: 6M
evaluation: {every_steps: 1M, episodes: 100, opponent: tracker}
checkpoint: {every_steps: 2M}
