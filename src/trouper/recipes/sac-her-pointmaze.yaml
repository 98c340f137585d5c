# SAC with hindsight replay reaches any goal in a maze. It needs the package gymnasium-robotics.
env: {id: PointMaze_UMaze-v3, kwargs: {continuing_task: false}}
algorithm:
  name: sac
  gamma: 0.98
  lr: {start: 1e-3, end: 1e-4}
  updates_per_step: 0.5
  temperature: 0.002
replay: {hindsight: true}
network: {hidden: [128, 128]}
steps: 100k
