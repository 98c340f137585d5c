# 16 envs x 128 steps, 10 epochs x 4 minibatches, no early stop.
env: HalfCheetah-v5
algorithm: {name: ppo, epochs: 10, minibatches: 4, target_kl: null}
network: {hidden: [64, 64], activation: tanh}
rollout: {shards: 2, envs_per_shard: 8, length: 128}
