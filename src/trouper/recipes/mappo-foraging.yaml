# MAPPO teaches two agents to lift food that neither can alone. It needs the package lbforaging.
env: Foraging-8x8-2p-2f-coop-v3
algorithm: {name: mappo, entropy_weight: 0.01}
network: {hidden: [128, 128], activation: relu}
rollout: {envs_per_shard: 16}
steps: 600k
