# CartPole by PPO with an auxiliary loss, which trains the encoder that the actor and the critic share.
env: CartPole-v1
algorithm: {name: aux_ppo:AuxPpo, lr: 1e-3, dynamics_weight: {start: 1, end: 0.1}}
network: {encoder: aux_ppo:Encoder, hidden: [64]}
rollout: {shards: 2}
evaluation: {every_steps: 20k, episodes: 10}
steps: 60k
