# `league-leduc` for longer, which ends nearer the equilibrium. It needs the games extra.
env: {source: openspiel, id: leduc_poker}
league: {scheme: self_play, snapshot_every_steps: 2M}
algorithm:
  name: mmd
  lr: {start: 1e-2, end: 4e-3}
  gamma: 1
  entropy_weight: {start: 0.015, end: 0.007}
  barrier_weight: {start: 0.007, end: 0.003}
  magnet_steps: 700k
network: {critic: {hidden: [64, 64]}}
rollout: {shards: 2, envs_per_shard: 256, length: 8}
steps: 30M
evaluation: {every_steps: 2M, deterministic: false}
checkpoint: {every_steps: 4M}
