# PPO teaches Brax's Ant to run, with settings in the style of rl_games. It needs the brax extra.
env:
  source: brax
  id: ant
  kwargs: {backend: spring}
  action_clip: 1
algorithm:
  name: ppo
  lr: 3e-4
  adaptive_kl: 0.008
  epochs: 4
  minibatches: 2
  value_weight: 1
  value_clip: 0.2
  bounds_weight: 1e-4
  max_grad_norm: 1
network: {hidden: [256, 128, 64], activation: elu}
normalize: {reward_scale: 0.6, observation_clip: 5}
rollout: {shards: 1, envs_per_shard: 2048, length: 16}
steps: 10M
