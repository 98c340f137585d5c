# Pendulum by TQC, an off-policy algorithm with a config of its own.
env: Pendulum-v1
algorithm: {name: tqc:Tqc, lr: 1e-3, batch_size: 128, quantiles: 15, dropped_quantiles: 1}
network: {hidden: [64, 64]}
evaluation: {every_steps: 3k, episodes: 10}
steps: 12k
