# CartPole through an encoder of your own.
env: CartPole-v1
network:
  encoder: gated:Gated
  encoder_kwargs: {width: 64}
steps: 100k
