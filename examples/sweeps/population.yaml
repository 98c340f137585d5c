# The job's own rate is far too low, and all four members start from it.
job: {env: CartPole-v1, algorithm: {lr: 1e-6}, steps: 300k}
population:
  start: job
  factor: 3
  laggards: 0.5
  space:
    algorithm.lr: {low: 1e-6, high: 1e-2, log: true}
