# A recurrent student learns Pendulum without its velocity, from a teacher that saw it. Give algorithm.teacher=RUN.
env: {factory: "trouper.recipes.tasks:split_velocity", kwargs: {task: Pendulum-v1}}
algorithm: {name: distill, lr: {start: 3e-3, end: 0}, batch_size: 32}
network: {critic_only: [velocity], memory: gru, hidden: [128, 128]}
replay: {sequence_length: 8, burn_in: 4}
steps: 60k
