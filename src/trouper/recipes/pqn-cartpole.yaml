# PQN balances CartPole's pole, with no replay buffer.
env: CartPole-v1
algorithm: pqn
steps: 500k
