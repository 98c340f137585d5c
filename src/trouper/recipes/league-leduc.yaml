# Self-play lowers the exploitability of Leduc poker. It needs the games extra.
env: {source: openspiel, id: leduc_poker}
league: {scheme: self_play, snapshot_every_steps: 1M}
algorithm:
  name: mappo
  lr: {start: 1e-3, end: 0}
  gamma: 1
  gae_lambda: 0.8
  normalize_advantages: false
  entropy_weight: {start: 0.12, end: 0.05}
  barrier_weight: {start: 0.1, end: 0.05}
  magnet_weight: 0.5
  magnet_steps: 2.5M
  epochs: 1
network: {hidden: [128, 128], activation: relu}
rollout: {shards: 2, envs_per_shard: 256, length: 16, lag: 1}
steps: 12M
evaluation: {every_steps: 500k, deterministic: false}
checkpoint: {every_steps: 2M}
