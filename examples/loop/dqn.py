"""A whole training loop from Trouper's parts: double DQN on CartPole. Run it with `python examples/loop/dqn.py`."""

import torch

import trouper
from trouper.networks import Target
from trouper.optim import Adam
from trouper.replay import ReplayBuffer

JOB = {
    "env": "CartPole-v1",
    "algorithm": "dqn",  # for a Q-network as the model, and epsilon-greedy exploration
    "steps": 60_000,
    "resources": {"actors": 0},  # Any other number steps the envs on Ray, with the same result.
}


def main() -> None:
    torch.manual_seed(0)
    with trouper.Collector(JOB) as collector:
        model = collector.model
        target, optimizer = Target(model), Adam(model, 5e-4, max_grad_norm=10)
        buffer = ReplayBuffer(model, capacity=100_000, gamma=0.99, n_step=3)

        @trouper.compiled
        def step(batch: trouper.Transitions) -> None:
            with torch.no_grad():
                next_values = target(batch.next_inputs).value(model(batch.next_inputs).mode())
            values = model(batch.inputs).value(batch.actions)
            optimizer.step((values - batch.rewards - batch.discounts * next_values).square().mean())
            target.update(0.01)

        for number, rollout in enumerate(collector, 1):
            buffer.add(rollout)
            for _ in range(rollout.valid.numel() // 4):
                step(buffer.sample(128))
            if number % 50 == 0:
                print(
                    f"{collector.env_steps:,} steps: mean return {sum(collector.returns) / len(collector.returns):.0f}"
                )


if __name__ == "__main__":
    main()
