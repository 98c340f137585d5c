# 512 envs x 32 steps, in batches of 2,048.
env: CartPole-v1
algorithm: {name: impala, minibatches: 8}
network: {hidden: [64, 64], activation: tanh}
rollout: {shards: 2, envs_per_shard: 256, length: 32}
