# Self-play lowers the exploitability of Leduc poker. It needs the games extra.
env: {source: openspiel, id: leduc_poker}
league: {scheme: self_play, snapshot_every_steps: 1M}
algorithm:
  name: mappo
  lr: {start: 1.5e-3, end: 0}
  gamma: 1
  gae_lambda: 0.8
  normalize_advantages: false
  entropy_weight: {start: 0.3, end: 0.03}
  magnet_weight: 0.5
  magnet_steps: 500k
  epochs: 1
network: {hidden: [128, 128], activation: relu}
rollout: {shards: 2, envs_per_shard: 256, length: 16, lag: 1}
steps: 15M
evaluation: {every_steps: 500k, deterministic: false}
checkpoint: {every_steps: 2M}
