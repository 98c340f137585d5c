# `league-leduc` for longer, which ends nearer the equilibrium. It needs the games extra.
env: {source: openspiel, id: leduc_poker}
league: {scheme: self_play, snapshot_every_steps: 2M}
algorithm:
  name: mmd
  lr: {start: 8e-3, end: 1e-3}
  gamma: 1
  minibatches: 4
  entropy_weight: {start: 0.01, end: 0.003}
  barrier_weight: {start: 0.01, end: 0.002}
  magnet_steps: 500k
network: {critic: {hidden: [64, 64]}}
rollout: {shards: 2, envs_per_shard: 256, length: 16, lag: 1}
steps: 40M
evaluation: {every_steps: 2M, deterministic: false}
checkpoint: {every_steps: 4M}
