# DQN balances CartPole's pole.
env: CartPole-v1
algorithm:
  name: dqn
  lr: {start: 5e-4, end: 0}
steps: 50k
