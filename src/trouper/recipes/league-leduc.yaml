# Self-play comes close to the equilibrium of Leduc poker. It needs the games extra.
env: {source: openspiel, id: leduc_poker}
league: {scheme: self_play, snapshot_every_steps: 1M}
algorithm:
  name: mmd
  lr: {start: 8e-3, end: 2e-3}
  gamma: 1
  minibatches: 4
  entropy_weight: {start: 0.012, end: 0.004}
  barrier_weight: {start: 0.015, end: 0.004}
  magnet_steps: 500k
network: {critic: {hidden: [64, 64]}}
rollout: {shards: 2, envs_per_shard: 256, length: 16, lag: 1}
steps: 18M
evaluation: {every_steps: 1M, deterministic: false}
checkpoint: {every_steps: 2M}
