# CartPole by an algorithm of your own. Keys other than `name` are its arguments.
env: CartPole-v1
algorithm: {name: a2c:A2c, lr: 2e-3}
normalize: {rewards: true}
rollout: {shards: 2, length: 16}
steps: 100k
