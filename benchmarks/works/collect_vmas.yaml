# 20,000 envs x 16 steps, with one policy for the three agents. Only its collection is timed.
env: {source: vmas, id: simple_spread, kwargs: {n_agents: 3, max_steps: 100}}
algorithm: ppo
network: {hidden: [64, 64], activation: tanh}
rollout: {shards: 2, envs_per_shard: 10000, length: 16}
