# PPO balances CartPole's pole, in a few seconds.
env: CartPole-v1
algorithm:
  name: ppo
  lr: {start: 2e-3, end: 0}
steps: 250k
