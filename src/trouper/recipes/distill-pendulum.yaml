# A recurrent student learns Pendulum without its velocity, from a teacher that saw it. Give algorithm.teacher=RUN.
env: {factory: "trouper.recipes.tasks:split_velocity", kwargs: {task: Pendulum-v1}}
algorithm: distill
network: {critic_only: [velocity], memory: gru, hidden: [128, 128]}
replay: {sequence_length: 8, burn_in: 4}
steps: 30k
