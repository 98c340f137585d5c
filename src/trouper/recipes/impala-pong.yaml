# IMPALA plays Pong from its screen. It needs the atari extra.
env: ALE/Pong-v5
algorithm:
  name: impala
  lr: {start: 5e-4, end: 0}
  entropy_weight: 0.01
  minibatches: 2
network: {hidden: []}
rollout: {shards: 2, envs_per_shard: 8, length: 32}
steps: 10M
