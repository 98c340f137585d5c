# 16 envs x 32 steps, in one batch of 512. Both heads sit on the Nature CNN.
env: ALE/Pong-v5
algorithm: {name: impala, minibatches: 1, entropy_weight: 0.01}
network: {hidden: []}
rollout: {shards: 2, envs_per_shard: 8, length: 32}
