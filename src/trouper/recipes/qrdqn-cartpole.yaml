# QR-DQN, which is DQN with a head of quantiles, balances CartPole's pole.
env: CartPole-v1
algorithm:
  name: dqn
  lr: {start: 1e-3, end: 0}
  quantiles: 16
network: {hidden: [128, 128]}
steps: 50k
