# Recurrent DQN, on sequence replay as in R2D2, balances CartPole's pole without seeing velocities.
env: {factory: "trouper.recipes.tasks:without_velocity", kwargs: {task: CartPole-v1}}
algorithm:
  name: dqn
  lr: {start: 1e-3, end: 0}
  updates_per_step: 0.125
  tau: 0.02
network: {memory: gru, hidden: [128]}
replay: {sequence_length: 8, burn_in: 4}
steps: 60k
