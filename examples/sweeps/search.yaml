# The job's own rate is far too low. A search finds a better one.
job: {env: CartPole-v1, algorithm: {lr: 1e-6}, steps: 200k}
search:
  trials: 10
  space:
    algorithm.lr: {low: 1e-6, high: 1e-2, log: true}
