# SAC swings up Pendulum, from a hundred episodes.
env: Pendulum-v1
algorithm: sac
steps: 20k
