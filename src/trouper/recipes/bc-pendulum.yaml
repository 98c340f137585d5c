# BC copies an expert's episodes of Pendulum. Give dataset=NAME.
env: Pendulum-v1
algorithm: bc
steps: 10k
