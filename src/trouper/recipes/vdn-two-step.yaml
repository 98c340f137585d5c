# VDN settles for 7 in the two-step game, since the best return, 8, is no sum of parts.
env: {factory: "trouper.recipes.two_step:TwoStep"}
algorithm: {name: vdn, epsilon: 1}
policies: separate
network: {hidden: [64]}
steps: 10k
