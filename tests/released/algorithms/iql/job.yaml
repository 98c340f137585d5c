env:
  id: Pendulum-v1
  factory: null
  source: gymnasium
  wrappers: []
  batched: false
  native: true
  action_bounds: null
  action_clip: null
  kwargs: {}
algorithm:
  name: iql
  gamma: 0.99
  lr:
    start: 0.001
    end: 0.0001
    shape: linear
    steps: 20000
  max_grad_norm: null
  batch_size: 8
  updates_per_step: 1.0
  warmup_steps: 0
  tau: 0.005
  target_interval: 1
  layer_norm: false
  critics: 2
  expectile: 0.7
  advantage_scale: 3.0
  max_weight: 100.0
steps: 128
stop:
  mean_return: null
  minutes: null
  at_step: null
seed: 0
continue_from: null
network:
  hidden: [8]
  activation: relu
  encoder: nature
  encoder_kwargs: {}
  channels: auto
  memory: none
  memory_size: 64
  critic_only: []
  central_critic: false
  log_std: 0.0
  init_from: null
normalize:
  observations: true
  pixels: false
  values: false
  rewards: false
  reward_clip: null
  reward_scale: 1.0
  observation_clip: null
rollout:
  shards: 2
  envs_per_shard: 2
  length: 8
  lag: 1
  order: fixed
  timeout_s: 300.0
replay:
  capacity: 220
  shards: 1
  n_step: 1
  prioritized: false
  alpha: 0.6
  beta: 0.4
  share_frames: true
  save: true
  on_device: false
dataset:
  names: [pendulum/x-v0]
  online: false
policies: {}
league: false
evaluation: null
tracking:
  tensorboard: false
  wandb: null
  info: false
checkpoint:
  every_steps: 100000
  keep: 3
resources:
  actors: 0
  learners: 1
  device: cpu
  precision: fp32
  graphs: false
  colocate: auto
  gpus_per_actor: auto
  threads: 1
  move_shards: true
module_paths: []
