# SAC balances CartPole's pole, with Discrete actions.
env: CartPole-v1
algorithm:
  name: sac
  lr: {start: 5e-4, end: 0}
rollout: {length: 25}  # So short a run needs fresher weights than the default gives.
steps: 30k
