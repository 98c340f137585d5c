# TQC teaches MuJoCo's Hopper to hop.
env: Hopper-v5
algorithm: tqc
steps: 100k
