# PPO with a magnet comes close to the equilibrium of Kuhn poker in self-play. It needs the games extra.
env: {source: openspiel, id: kuhn_poker}
league: {scheme: self_play, snapshot_every_steps: 500k}
algorithm:
  name: ppo
  lr: {start: 1e-3, end: 0}
  gamma: 1
  gae_lambda: 1
  normalize_advantages: false
  entropy_weight: {start: 0.1, end: 0.005}
  magnet_weight: 0.5
  magnet_steps: 150k
  epochs: 1
rollout: {shards: 2, envs_per_shard: 256, length: 8}
steps: 4M
evaluation: {every_steps: 250k, deterministic: false}
checkpoint: {every_steps: 1M}
