# Self-play learns OpenSpiel's Connect Four. It needs the games extra.
env: {source: openspiel, id: connect_four}
league: {scheme: fictitious, self_play: 0.9, snapshot_every_steps: 500k, opponents: 2}
algorithm:
  name: ppo
  lr: {start: 1.5e-3, end: 0}
  gamma: 0.95
  gae_lambda: 0.6
  entropy_weight: {start: 0.15, end: 0.08}
  epochs: 1
  minibatches: 16
network: {encoder: "trouper.recipes.connect_four:OpenLines", hidden: [128], activation: relu}
normalize: {observations: false}
rollout: {shards: 2, envs_per_shard: 256, length: 16, lag: 1}
steps: 3M
checkpoint: {every_steps: 1M}
