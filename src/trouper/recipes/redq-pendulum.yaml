# REDQ, which is SAC with ten critics and many updates a step, swings up Pendulum from 20 episodes.
env: Pendulum-v1
algorithm:
  name: sac
  critics: 10
  sampled_critics: 2
  policy_value: mean
  updates_per_step: 20
  policy_delay: 20
network: {hidden: [64, 64]}
rollout: {shards: 1, length: 25}
steps: 4k
