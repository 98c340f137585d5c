# A league learns never to lose at PettingZoo's tic-tac-toe. It needs the games extra.
env: {source: pettingzoo, id: classic/tictactoe-v3}
league: {scheme: fictitious, self_play: 0.7, snapshot_every_steps: 100k, opponents: 2}
algorithm:
  name: ppo
  lr: {start: 2e-3, end: 0}
  gamma: 0.98
  gae_lambda: 0.5
  normalize_advantages: false
  entropy_weight: 0.2
network: {hidden: [128, 128], activation: relu}
normalize: {observations: false}
rollout: {shards: 2, envs_per_shard: 64, length: 16}
steps: 1M
