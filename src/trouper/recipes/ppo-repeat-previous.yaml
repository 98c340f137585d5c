# PPO with a Transformer names the card of 32 steps ago. It needs the package popgym.
env: popgym-RepeatPreviousMedium-v0
algorithm: {name: ppo, gamma: 0.5, epochs: 2, entropy_weight: 0.003}
network: {memory: transformer, memory_size: 32, transformer: {context: 40, layers: 1}}
steps: 100k
