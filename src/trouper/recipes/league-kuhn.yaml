# Self-play comes close to the equilibrium of Kuhn poker. It needs the games extra.
env: {source: openspiel, id: kuhn_poker}
league: {scheme: self_play, snapshot_every_steps: 500k}
algorithm:
  name: mmd
  lr: {start: 5e-3, end: 1e-3}
  gamma: 1
  minibatches: 4
  entropy_weight: {start: 0.008, end: 0.001, steps: 2M}
  barrier_weight: {start: 0.008, end: 0.001, steps: 2M}
network: {hidden: [64, 64]}
rollout: {shards: 2, envs_per_shard: 256, length: 8}
steps: 4M
evaluation: {every_steps: 250k, deterministic: false}
checkpoint: {every_steps: 1M}
