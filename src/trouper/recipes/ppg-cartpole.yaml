# PPG balances CartPole's pole.
env: CartPole-v1
algorithm: ppg
steps: 500k
