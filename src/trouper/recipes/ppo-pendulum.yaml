# PPO swings up Pendulum, with continuous actions.
env: Pendulum-v1
algorithm:
  name: ppo
  gamma: 0.95
  lr: {start: 1e-3, end: 0}
steps: 300k
