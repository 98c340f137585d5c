# DQN with hindsight replay matches 20 bits to a goal, which it never does by chance.
env: {factory: "trouper.recipes.tasks:BitFlip"}
algorithm: {name: dqn, gamma: 0.95, lr: {start: 1e-3, end: 1e-4}}
replay: {hindsight: true}
network: {hidden: [256]}
steps: 60k
