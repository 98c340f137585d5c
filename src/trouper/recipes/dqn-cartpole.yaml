# DQN balances CartPole's pole.
env: CartPole-v1
algorithm:
  name: dqn
  lr: {start: 5e-4, end: 0}
rollout: {length: 25}
steps: 50k
