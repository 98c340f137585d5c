# SAC teaches HalfCheetah to run. It needs the mujoco extra.
env: HalfCheetah-v5
algorithm:
  name: sac
  lr: {start: 1e-3, end: 1e-4, shape: cosine}
  critics: 1  # HalfCheetah never falls, so the caution of two only slows it. Keep the default for envs that do.
  temperature: 0.2
  updates_per_step: 0.5
  tau: 0.01
  warmup_steps: 10000
network: {hidden: [128, 128, 128], activation: elu}
normalize: {observations: false}
rollout: {shards: 2, envs_per_shard: 4, length: 25}
steps: 1M
