# Self-play comes close to the equilibrium of Kuhn poker. It needs the games extra.
env: {source: openspiel, id: kuhn_poker}
league: {scheme: self_play, snapshot_every_steps: 500k}
algorithm:
  name: ppo
  lr: {start: 1e-3, end: 0}
  gamma: 1
  gae_lambda: 1
  entropy_weight: {start: 0.2, end: 0.03}
  epochs: 1
  minibatches: 4
rollout: {shards: 2, envs_per_shard: 256, length: 16}
steps: 5M
evaluation: {every_steps: 250k, deterministic: false}
checkpoint: {every_steps: 1M}
