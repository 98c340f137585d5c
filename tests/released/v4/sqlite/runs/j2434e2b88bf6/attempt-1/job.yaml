env:
  id: CartPole-v1
  factory: null
  source: gymnasium
  wrappers: []
  batched: false
  native: true
  isolated: auto
  action_bounds: null
  action_clip: null
  max_entities: null
  kwargs: {}
algorithm:
  name: ppo
  gamma: 0.99
  lr: 0.001
  max_grad_norm: 0.5
  weight_decay: 0.0
  adam_betas: [0.9, 0.999]
  adam_epsilon: 1.0e-05
  minibatches: 4
  critic_lr: null
  entropy_weight: 0.01
  value_weight: 0.5
  epochs: 4
  gae_lambda: 0.95
  clip: 0.2
  value_clip: null
  normalize_advantages: true
  target_kl: null
  adaptive_kl: null
  bounds_weight: 0.0
  rpo_alpha: 0.0
  barrier_weight: 0.0
  magnet_weight: 0.0
  magnet_steps: 500000
  symmetry: null
  augment: true
  mirror_weight: 0.0
steps: 96
stop:
  mean_return: null
  eval_return: null
  minutes: null
  at_step: null
seed: 0
continue_from: null
network:
  hidden: [4]
  activation: tanh
  body: mlp
  body_kwargs: {}
  actor:
    hidden: null
    activation: null
    body: null
    body_kwargs: null
  critic:
    hidden: null
    activation: null
    body: null
    body_kwargs: null
    batch_norm: false
  head: null
  head_kwargs: {}
  encoder: nature
  encoder_kwargs: {}
  channels: auto
  memory: none
  memory_size: 64
  transformer:
    context: 32
    layers: 2
    heads: 4
  memory_kwargs: {}
  critic_only: []
  central_critic: false
  log_std: 0.0
  init_from: null
normalize:
  observations: true
  pixels: false
  values: true
  rewards: false
  reward_clip: null
  reward_scale: 1.0
  observation_clip: null
rollout:
  shards: 2
  envs_per_shard: 2
  length: 8
  lag: 0
  order: fixed
  inference: actors
  timeout_s: 300.0
exploration:
  rnd: null
  noise_correlation: 0.0
replay: null
dataset: null
policies: {}
league: false
evaluation:
  every_steps: 100000
  episodes: 2
  env: null
  envs: auto
  deterministic: true
  max_length: 30000
  opponent: random
callbacks: []
tracking:
  tensorboard: false
  wandb: null
  info: false
checkpoint:
  every_steps: 100000
  every_minutes: 5.0
  keep: 3
resources:
  actors: 0
  learners: 1
  device: cpu
  gpu_share: auto
  precision: fp32
  graphs: false
  kernels: true
  colocate: auto
  gpus_per_actor: auto
  threads: 1
  move_shards: true
module_paths: []
