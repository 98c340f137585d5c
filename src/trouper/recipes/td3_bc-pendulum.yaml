# TD3+BC learns Pendulum from episodes of mixed quality. Give dataset=NAME.
env: Pendulum-v1
algorithm:
  name: td3_bc
  q_weight: 50  # since half of the actions are random, and not worth copying
  gamma: 0.97
  tau: 0.05
  lr: {start: 1e-3, end: 0}
network: {hidden: [128, 128]}
steps: 30k
