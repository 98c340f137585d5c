# MAPPO sends three agents to three landmarks, in PettingZoo's particle world. It needs the games extra.
env: {source: pettingzoo, id: mpe/simple_spread-v4}
algorithm:
  name: mappo
  lr: {start: 2e-3, end: 0}
  gamma: 0.9
  gae_lambda: 0.7
  entropy_weight: 0.01
  epochs: 8
  minibatches: 4
network: {hidden: [128, 128], activation: relu}
rollout: {shards: 2, envs_per_shard: 32, length: 25}
steps: 800k
