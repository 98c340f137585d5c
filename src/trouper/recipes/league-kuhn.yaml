# Self-play comes close to the equilibrium of Kuhn poker. It needs the games extra.
env: {source: openspiel, id: kuhn_poker}
league: {scheme: self_play, snapshot_every_steps: 500k}
algorithm:
  name: mmd
  lr: {start: 5e-3, end: 2e-3}
  gamma: 1
  entropy_weight: {start: 0.002, end: 0.001}
  barrier_weight: {start: 0.004, end: 0.0015}
  magnet_weight: 0.4
  magnet_steps: 100k
network: {hidden: [64, 64]}
rollout: {shards: 2, envs_per_shard: 256, length: 8}
steps: 8M
evaluation: {every_steps: 500k, deterministic: false}
checkpoint: {every_steps: 2M}
