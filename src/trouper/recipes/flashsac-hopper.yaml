# FlashSAC teaches Hopper to hop, with none of its keys tuned. It needs the mujoco extra.
env: Hopper-v5
algorithm: flashsac
steps: 100k
