# IMPALA balances CartPole's pole, acting while it learns.
env: CartPole-v1
algorithm:
  name: impala
  lr: {start: 7e-4, end: 0}
steps: 1M
