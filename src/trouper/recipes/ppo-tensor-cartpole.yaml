# PPO balances 1,024 poles at once, in torch and on the GPU if there is one.
env: {source: tensor, id: CartPole-v1}
algorithm:
  name: ppo
  lr: {start: 3e-3, end: 0}
rollout: {shards: 1, envs_per_shard: 1024, length: 16}
steps: 1M
