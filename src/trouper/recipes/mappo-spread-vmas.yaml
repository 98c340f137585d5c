# MAPPO sends three agents to three landmarks, in VMAS. It needs the vmas extra.
env: {source: vmas, id: simple_spread, kwargs: {max_steps: 25}}
algorithm:
  name: mappo
  lr: {start: 2e-3, end: 0}
  gamma: 0.85
  gae_lambda: 0.7
  entropy_weight: 0.01
  epochs: 2
  minibatches: 16
network: {hidden: [128, 128], activation: relu, log_std: -0.5}
rollout: {shards: 1, envs_per_shard: 512, length: 25}
steps: 6M
