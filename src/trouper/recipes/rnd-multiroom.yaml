# PPO with RND's bonus finds the way through six of MiniGrid's rooms. It needs the package minigrid.
env: MiniGrid-MultiRoom-N4-S5-v0
algorithm: {name: ppo, minibatches: 8, entropy_weight: 0.003, lr: {start: 1e-3, end: 2e-4}}
exploration:
  rnd: {weight: {start: 0.3, end: 0}, hidden: [64]}
network: {hidden: [], activation: relu}
steps: 600k
stop: {mean_return: 0.7}
