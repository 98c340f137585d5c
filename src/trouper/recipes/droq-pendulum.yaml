# DroQ, which is SAC with dropout and many updates a step, swings up Pendulum from 20 episodes.
env: Pendulum-v1
algorithm:
  name: sac
  dropout: 0.01
  layer_norm: true
  policy_value: mean
  updates_per_step: 20
  policy_delay: 20
network: {hidden: [64, 64]}
rollout: {shards: 1, length: 25}
steps: 4k
