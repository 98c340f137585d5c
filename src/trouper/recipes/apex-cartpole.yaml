# Ape-X balances CartPole's pole: DQN with many shards, each with its own epsilon, and a prioritised replay.
env: CartPole-v1
algorithm:
  name: dqn
  lr: {start: 5e-4, end: 0}
  epsilon: 0.4
  epsilon_spread: 7  # from 0.4 in the first shard to 0.4 ** 8 in the last
  batch_size: 256
  updates_per_step: 0.03125
  tau: 0.03
rollout: {shards: 8, envs_per_shard: 4, length: 25}
replay: {shards: 2, prioritized: true, n_step: 3}
steps: 200k
