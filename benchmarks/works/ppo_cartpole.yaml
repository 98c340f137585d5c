# 64 envs x 128 steps, 4 epochs x 4 minibatches, no early stop.
env: CartPole-v1
algorithm: {name: ppo, epochs: 4, minibatches: 4, target_kl: null}
network: {hidden: [64, 64], activation: tanh}
rollout: {shards: 2, envs_per_shard: 32, length: 128}
