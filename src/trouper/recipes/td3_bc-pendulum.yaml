# TD3+BC learns Pendulum from episodes of mixed quality. Give dataset=NAME.
env: Pendulum-v1
algorithm: td3_bc
steps: 10k
