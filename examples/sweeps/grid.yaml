# Two learning rates, with three seeds each.
job: {env: CartPole-v1, steps: 50k}
seeds: [1, 2, 3]
grid:
  algorithm.lr: [3e-4, 1e-3]
