# PQN balances CartPole's pole, with no replay buffer.
env: CartPole-v1
algorithm: {name: pqn, lr: {start: 1e-3, end: 0}}
steps: 500k
