# Self-play learns OpenSpiel's Connect Four. It needs the games extra.
env: {source: openspiel, id: connect_four}
league: {scheme: fictitious, self_play: 0.9, snapshot_every_steps: 500k, opponents: 2}
algorithm:
  name: ppo
  lr: {start: 1.5e-3, end: 0}
  gamma: 0.97
  gae_lambda: 0.6
  entropy_weight: {start: 0.15, end: 0.03}
  epochs: 1
  minibatches: 8
network: {hidden: [256, 128], activation: relu}
rollout: {shards: 2, envs_per_shard: 256, length: 16, lag: 1}
steps: 10M
checkpoint: {every_steps: 2M}
