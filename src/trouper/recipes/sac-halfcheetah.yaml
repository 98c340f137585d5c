# SAC teaches HalfCheetah to run. It needs the mujoco extra.
env: HalfCheetah-v5
algorithm:
  name: sac
  warmup_steps: 5000
steps: 1M
