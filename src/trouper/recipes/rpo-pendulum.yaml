# RPO, which is PPO with noise on the means of its actions, swings up Pendulum.
env: Pendulum-v1
algorithm:
  name: ppo
  rpo_alpha: 0.5
  gamma: 0.95
  lr: {start: 1e-3, end: 0}
steps: 300k
