"""PPO and SAC as one would write them in eager PyTorch, with the sizes of the jobs in gpu.py.

They keep everything on the device too, and read no value on the host. They normalise no observations or values.
"""

import copy
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Normal

from trouper import Job
from trouper.envs.tensor.classic import CartPole

GAMMA = 0.99


def mlp(inputs: int, job: Job, outputs: int, device: str) -> nn.Module:
    (first, second), activation = job.network.hidden, {"tanh": nn.Tanh, "relu": nn.ReLU}[job.network.activation]
    layers = nn.Linear(inputs, first), activation(), nn.Linear(first, second), activation(), nn.Linear(second, outputs)
    return nn.Sequential(*layers).to(device)


def per_second(work: Callable[[], Tensor], times: int) -> float:
    work().item()
    started = time.perf_counter()
    for _ in range(times):
        result = work()
    result.item()
    return times / (time.perf_counter() - started)


def descend(optimiser: torch.optim.Optimizer, loss: Tensor, max_norm: float | None = None) -> None:
    optimiser.zero_grad()
    loss.backward()
    if max_norm:
        nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], max_norm)
    optimiser.step()


def ppo_steps_per_second(job: Job, device: str) -> float:
    envs, length, settings = job.rollout.envs_per_shard, job.rollout.length, job.algorithm
    env, policy, critic = CartPole(envs, device), mlp(4, job, 2, device), mlp(4, job, 1, device)
    optimiser = torch.optim.Adam([*policy.parameters(), *critic.parameters()], 1e-3)
    env.reset()

    @torch.no_grad()
    def collect() -> list[Tensor]:
        rows, seen = [], env.state.T.float()
        for _ in range(length):
            choice = Categorical(logits=policy(seen), validate_args=False)
            following, reward, terminated, truncated, _ = env.step(action := choice.sample())
            rows.append((seen, action, choice.log_prob(action), reward.float(), ~(terminated | truncated)))
            seen = following.float()
        observations, actions, log_probs, rewards, goes_on = map(torch.stack, zip(*rows, strict=True))
        values = critic(torch.cat([observations, seen[None]]))[..., 0]
        advantages = rewards + GAMMA * values[1:] * goes_on - values[:-1]
        for t in reversed(range(length - 1)):
            advantages[t] += GAMMA * settings.gae_lambda * goes_on[t] * advantages[t + 1]
        standardised = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        return [x.flatten(0, 1) for x in (observations, actions, log_probs, standardised, advantages + values[:-1])]

    def one_round() -> Tensor:
        samples = collect()
        for _ in range(settings.epochs):
            for rows in torch.randperm(envs * length, device=device).chunk(settings.minibatches):
                observations, actions, log_probs, advantages, returns = (column[rows] for column in samples)
                choice = Categorical(logits=policy(observations), validate_args=False)
                ratios = (choice.log_prob(actions) - log_probs).exp()
                surrogate = torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages).mean()
                value_loss = (critic(observations)[:, 0] - returns).square().mean()
                descend(optimiser, loss := 0.5 * value_loss - surrogate - 0.003 * choice.entropy().mean(), 0.5)
        return loss

    return envs * length * per_second(one_round, max(1, job.steps // (envs * length) - 1))


def sac_updates_per_second(job: Job, device: str) -> float:
    """Only the updates, on random steps of Pendulum's shape."""
    policy, critics = mlp(3, job, 2, device), nn.ModuleList(mlp(4, job, 1, device) for _ in range(2))
    targets, log_alpha = copy.deepcopy(critics), torch.zeros((), device=device, requires_grad=True)
    of_policy, of_critics = torch.optim.Adam([*policy.parameters(), log_alpha]), torch.optim.Adam(critics.parameters())
    replay = torch.randn(100_000, 8, device=device)

    def act(observations: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = policy(observations).chunk(2, 1)
        normal = Normal(mean, log_std.clamp(-20, 2).exp(), validate_args=False)
        actions = (sample := normal.rsample()).tanh()
        return actions, normal.log_prob(sample) - (1 - actions.square() + 1e-6).log()

    def values(networks: nn.ModuleList, observations: Tensor, actions: Tensor) -> Tensor:
        return torch.stack([network(torch.cat([observations, actions], 1)) for network in networks])

    def update() -> Tensor:
        rows = torch.randint(len(replay), (job.algorithm.batch_size,), device=device)
        observations, actions, rewards, following = replay[rows].split([3, 1, 1, 3], 1)
        with torch.no_grad():
            alpha, (next_actions, next_log_probs) = log_alpha.exp(), act(following)
            wanted = rewards + GAMMA * (values(targets, following, next_actions).amin(0) - alpha * next_log_probs)
        descend(of_critics, (values(critics, observations, actions) - wanted).square().mean())
        chosen, log_probs = act(observations)
        loss = (alpha * log_probs - values(critics, observations, chosen).amin(0)).mean()
        descend(of_policy, loss - log_alpha * (log_probs.detach().mean() - 1))
        with torch.no_grad():
            for slow, quick in zip(targets.parameters(), critics.parameters(), strict=True):
                slow.lerp_(quick, 0.005)
        return loss

    return per_second(update, max(1, round(job.steps * job.algorithm.updates_per_step / 4)))
