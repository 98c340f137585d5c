# PPO plays Pong from its screen. It needs the atari extra.
env: ALE/Pong-v5
algorithm:
  name: ppo
  lr: {start: 5e-4, end: 0}
  entropy_weight: 0.01
  clip: 0.1
network: {hidden: []}
rollout: {shards: 2, envs_per_shard: 4, length: 128}
steps: 3M
