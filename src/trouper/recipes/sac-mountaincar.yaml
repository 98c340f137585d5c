# SAC with correlated noise drives up MountainCarContinuous's hill.
env: MountainCarContinuous-v0
algorithm: {name: sac, warmup_steps: 5000}
exploration: {noise_correlation: 0.95}
network: {hidden: [64, 64]}
steps: 50k
