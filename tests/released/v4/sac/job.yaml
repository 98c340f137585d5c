env:
  id: Pendulum-v1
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
  name: sac
  gamma: 0.99
  lr: 0.001
  max_grad_norm: null
  weight_decay: 0.0
  adam_betas: [0.9, 0.999]
  adam_epsilon: 1.0e-08
  batch_size: 16
  updates_per_step: 1.0
  warmup_steps: 40
  tau: 0.005
  target_interval: 1
  layer_norm: false
  critics: 2
  critic_lr: null
  temperature: auto
  target_entropy: -1.0
  sampled_critics: null
  policy_value: min
  policy_delay: 1
  dropout: 0.0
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
  activation: relu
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
  values: false
  rewards: auto
  reward_clip: null
  reward_scale: 1.0
  observation_clip: null
rollout:
  shards: 2
  envs_per_shard: 2
  length: 8
  lag: 1
  order: fixed
  inference: actors
  timeout_s: 300.0
exploration:
  rnd: null
  noise_correlation: 0.0
replay:
  capacity: 1000000
  shards: 1
  n_step: 1
  prioritized: true
  alpha: 0.6
  beta: 0.4
  hindsight: null
  sequence_length: null
  burn_in: null
  share_frames: true
  save: true
  on_device: false
dataset: null
policies: {}
league: false
evaluation: null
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
