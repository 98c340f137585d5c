# MADDPG sends three agents to three landmarks, in PettingZoo's particle world. It needs the games extra.
env: {source: pettingzoo, id: mpe/simple_spread-v4}
algorithm: {name: maddpg, gamma: 0.9}
steps: 150k
