# MAPPO teaches four robots to deliver shelves in a warehouse. It needs the package rware.
env: rware-tiny-4ag-v2
algorithm: {name: mappo, lr: {start: 1e-3, end: 0}, entropy_weight: {start: 0.01, end: 0.001}, epochs: 2}
network: {hidden: [128, 128], activation: relu}
rollout: {shards: 2, envs_per_shard: 16, length: 64}
steps: 20M
checkpoint: {every_steps: 1M}
