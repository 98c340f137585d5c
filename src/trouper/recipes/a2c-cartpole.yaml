# A2C balances CartPole's pole. With one update a round, PPO's ratio is 1 and its gradient is A2C's.
env: CartPole-v1
algorithm:
  name: ppo
  epochs: 1
  minibatches: 1
  gae_lambda: 1
  normalize_advantages: false
  entropy_weight: 0.003
  lr: {start: 2e-3, end: 0}
rollout: {shards: 2, envs_per_shard: 8, length: 16}
steps: 300k
