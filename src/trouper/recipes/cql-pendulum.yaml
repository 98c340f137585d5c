# CQL learns Pendulum from episodes of mixed quality. Give dataset=NAME.
env: Pendulum-v1
algorithm: {name: cql, penalty_weight: 0.2, tau: 0.02, action_samples: 2}
network: {hidden: [64, 64]}
steps: 15k
