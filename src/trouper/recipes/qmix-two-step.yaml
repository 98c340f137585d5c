# QMIX finds the best return, 8, of the two-step game in its paper.
env: {factory: "trouper.recipes.two_step:TwoStep"}
algorithm: {name: qmix, epsilon: 1}
policies: separate
network: {hidden: [64]}
steps: 10k
