# CQL learns Pendulum from episodes of mixed quality. Give dataset=NAME.
env: Pendulum-v1
algorithm: cql
steps: 10k
