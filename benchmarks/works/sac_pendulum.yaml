# As sac_halfcheetah, with small networks and a small batch.
env: Pendulum-v1
algorithm: {name: sac, lr: 3e-4, batch_size: 100, updates_per_step: 1, warmup_steps: 500, critics: 2}
network: {hidden: [64, 64], activation: relu}
rollout: {shards: 2, envs_per_shard: 2}
