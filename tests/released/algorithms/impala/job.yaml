env:
  id: CartPole-v1
  factory: null
  source: gymnasium
  wrappers: []
  batched: false
  native: true
  action_bounds: null
  action_clip: null
  kwargs: {}
algorithm:
  name: impala
  gamma: 0.99
  lr: 0.0005
  entropy_weight: 0.001
  value_weight: 0.5
  max_grad_norm: 0.5
  minibatches: 4
  vtrace_lambda: 1.0
  rho_clip: 1.0
  c_clip: 1.0
steps: 128
stop:
  mean_return: null
  minutes: null
  at_step: null
seed: 0
continue_from: null
network:
  hidden: [8]
  activation: tanh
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
  values: true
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
replay: null
dataset: null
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
