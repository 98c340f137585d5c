# The default sizes, with the plain DQN that every peer has: one update for every four env steps.
env: CartPole-v1
algorithm:
  name: dqn
  batch_size: 128
  updates_per_step: 0.25
  warmup_steps: 500
  double: false
  duelling: false
  layer_norm: false
  target_interval: 250
network: {hidden: [256, 256], activation: relu}
replay: {n_step: 1}
rollout: {shards: 2, envs_per_shard: 4}
