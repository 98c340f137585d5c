# SAC balances CartPole's pole, with Discrete actions.
env: CartPole-v1
algorithm:
  name: sac
  lr: {start: 5e-4, end: 0}
rollout: {length: 25}
steps: 50k
