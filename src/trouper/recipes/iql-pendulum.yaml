# IQL learns Pendulum from episodes of mixed quality. Give dataset=NAME.
env: Pendulum-v1
algorithm: iql
steps: 10k
