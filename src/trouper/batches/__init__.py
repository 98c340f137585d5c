"""What an algorithm learns from, as tensors: a rollout and its minibatches, or transitions from a replay buffer."""
