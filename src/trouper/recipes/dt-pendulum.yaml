# The Decision Transformer learns Pendulum from episodes of mixed quality. Give dataset=NAME.
env: Pendulum-v1
algorithm: dt
steps: 10k
