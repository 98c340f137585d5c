# PPO plays Pong from its screen, at half the usual width. It needs the atari extra.
env: {id: ALE/Pong-v5, kwargs: {img_width: 42}}
algorithm:
  name: ppo
  lr: {start: 8e-4, end: 0}
  entropy_weight: {start: 0.02, end: 0}
  clip: 0.2
  epochs: 3
  minibatches: 8
  gae_lambda: 0.85
network: {hidden: []}
normalize: {pixels: true}
rollout: {shards: 2, envs_per_shard: 16, length: 128}
steps: 2.5M
