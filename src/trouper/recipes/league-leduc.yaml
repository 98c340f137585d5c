# Self-play comes close to the equilibrium of Leduc poker. It needs the games extra.
env: {source: openspiel, id: leduc_poker}
league: {scheme: self_play, snapshot_every_steps: 1M}
algorithm:
  name: mmd
  lr: {start: 1e-2, end: 1e-3}
  gamma: 1
  entropy_weight: {start: 0.015, end: 0.006}
  barrier_weight: {start: 0.007, end: 0.003}
  magnet_steps: 700k
network: {critic: {hidden: [64, 64]}}
rollout: {shards: 2, envs_per_shard: 256, length: 8}
steps: 18M
evaluation: {every_steps: 1M, deterministic: false}
checkpoint: {every_steps: 2M}
