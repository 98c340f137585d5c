# Recurrent SAC swings up Pendulum without seeing its velocity.
env: {factory: "trouper.recipes.tasks:without_velocity", kwargs: {task: Pendulum-v1}}
algorithm:
  name: sac
  lr: {start: 2e-3, end: 2e-4}
  tau: 0.02
  batch_size: 32
network: {memory: gru, memory_size: 32, hidden: [64, 64]}
replay: {sequence_length: 8, burn_in: 4}
steps: 50k
