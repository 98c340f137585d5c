# Evaluation plays the env as it is built, at the full distance. With `callbacks=[]`, nothing is learned.
env: {factory: reach:Reach}
steps: 200k
evaluation: {every_steps: 50k, episodes: 100}
callbacks:
  - name: trouper.callbacks:Curriculum
    kwargs: {levels: [0.1, 0.2, 0.4, 0.7, 1.0], score: 0.8}
