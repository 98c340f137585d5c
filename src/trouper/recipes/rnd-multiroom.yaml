# PPO with RND's bonus finds the way through MiniGrid's rooms. It needs the package minigrid.
env: MiniGrid-MultiRoom-N4-S5-v0
algorithm: ppo
exploration: {rnd: true}
network: {encoder: flat, hidden: [128, 128], activation: relu}
steps: 1M
