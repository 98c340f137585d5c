# SAC with hindsight replay reaches any goal in a maze. It needs the package gymnasium-robotics.
env: {id: PointMaze_UMaze-v3, kwargs: {continuing_task: false}}
algorithm:
  name: sac
  gamma: 0.99
  tau: 0.02
  lr: {start: 1e-3, end: 1e-4}
  updates_per_step: 0.5
  temperature: 0.0005  # A larger bonus for entropy would outweigh the one reward of 1.
exploration: {noise_correlation: 0.8}
replay: {hindsight: true}
network: {hidden: [128, 128]}
steps: 100k
