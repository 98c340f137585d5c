# PPO balances CartPole's pole, in a few seconds.
env: CartPole-v1
algorithm: ppo
steps: 200k
