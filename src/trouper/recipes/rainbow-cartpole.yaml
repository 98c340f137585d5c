# Rainbow balances CartPole's pole: DQN that is double, duelling, distributional, noisy, prioritised and n-step.
env: CartPole-v1
algorithm:
  name: dqn
  lr: {start: 1e-3, end: 0}
  double: true
  duelling: true
  noisy: true
  distributional: {atoms: 51, low: 0, high: 100}  # every discounted return that CartPole can give
network: {hidden: [128, 128]}
replay: {prioritized: true, alpha: 0.5, beta: {start: 0.4, end: 1}, n_step: 3}
rollout: {length: 25}
steps: 50k
