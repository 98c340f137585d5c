env: CartPole-v1
steps: 100k
