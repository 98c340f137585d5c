# CartPole without its velocities, which a policy can only work out by remembering.
env:
  id: CartPole-v1
  wrappers:
    - {name: hiding:Keep, kwargs: {indices: [0, 2]}}
    - FlattenObservation  # one of Gymnasium's own
network: {memory: lstm}
steps: 300k
