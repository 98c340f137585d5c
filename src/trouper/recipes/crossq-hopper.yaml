# CrossQ teaches MuJoCo's Hopper to hop.
env: Hopper-v5
algorithm: crossq
steps: 100k
