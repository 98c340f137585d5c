# CrossQ teaches MuJoCo's Hopper to hop.
env: Hopper-v5
algorithm: {name: crossq, batch_size: 128}
steps: 100k
