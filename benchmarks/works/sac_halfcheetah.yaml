# One update of the critics and one of the policy for each env step.
env: HalfCheetah-v5
algorithm: {name: sac, lr: 3e-4, batch_size: 256, updates_per_step: 1, warmup_steps: 500, critics: 2}
network: {hidden: [256, 256], activation: relu}
rollout: {shards: 2, envs_per_shard: 2}
