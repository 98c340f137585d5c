# TD3 swings up Pendulum.
env: Pendulum-v1
algorithm: td3
steps: 20k
