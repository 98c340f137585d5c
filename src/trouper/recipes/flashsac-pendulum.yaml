# FlashSAC teaches Pendulum to swing up, with none of its keys tuned.
env: Pendulum-v1
algorithm: flashsac
steps: 10k
