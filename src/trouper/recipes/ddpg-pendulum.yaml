# DDPG, which is TD3 without its three additions, swings up Pendulum.
env: Pendulum-v1
algorithm:
  name: td3
  critics: 1
  policy_delay: 1
  target_noise: 0
steps: 20k
