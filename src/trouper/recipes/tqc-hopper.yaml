# TQC teaches MuJoCo's Hopper to hop.
env: Hopper-v5
algorithm: {name: tqc, batch_size: 128}
steps: 100k
