"""What each work could reach here if only its env and its matrix products took time. Usage: python limits.py"""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from itertools import pairwise

import gymnasium
import numpy as np

from trouper.machine import usable_cpus, use_one_thread


def seconds_of(work: Callable[[], object], calls: int) -> float:
    """Of one call, at the best of five tries."""

    def once() -> float:
        started = time.perf_counter()
        for _ in range(calls):
            work()
        return (time.perf_counter() - started) / calls

    return min(once() for _ in range(5))


def multiplications_a_second() -> float:
    a, b = np.random.default_rng(0).random((2, 768, 768), np.float32)
    return 768**3 / seconds_of(lambda: a @ b, 5)


def env_seconds(env: gymnasium.vector.VectorEnv, calls: int) -> float:
    """Of one env's step, with random actions."""
    env.reset(seed=0)
    actions = iter([env.action_space.sample() for _ in range(5 * calls)])
    seconds = seconds_of(lambda: env.step(next(actions)), calls) / env.num_envs
    env.close()
    return seconds


def cartpole(envs: int) -> float:
    return env_seconds(gymnasium.make_vec("CartPole-v1", envs, "vector_entry_point"), 500)


def halfcheetah() -> float:
    return env_seconds(gymnasium.make_vec("HalfCheetah-v5", 8, "sync"), 200)


def pong() -> float:
    from ale_py.vector_env import AtariVectorEnv

    return env_seconds(AtariVectorEnv("pong", 8, num_threads=1, repeat_action_probability=0.25), 40)


def simple_spread() -> float:
    import vmas

    use_one_thread()
    env = vmas.make_env("simple_spread", 10_000, n_agents=3)
    actions = env.get_random_actions()
    return seconds_of(lambda: env.step(actions), 5) / env.num_envs


def mlp(*sizes: int) -> list[int]:
    return [inputs * outputs for inputs, outputs in pairwise(sizes)]


def learning(layers: Sequence[int]) -> int:
    """Forwards, then the gradients of the weights, and of all inputs but the first layer's."""
    return 3 * sum(layers) - layers[0]


def actor_critic(inputs: int, outputs: int, epochs: int, valued: bool) -> int:
    policy, critic = mlp(inputs, 64, 64, outputs), mlp(inputs, 64, 64, 1)
    return sum(policy) + valued * sum(critic) + epochs * (learning(policy) + learning(critic))


def sac(inputs: int, actions: int, width: int, batch_size: int) -> int:
    """The next action, and both targets; the policy and both critics learn; both critics judge the policy."""
    policy, critic = mlp(inputs, width, width, 2 * actions), mlp(inputs + actions, width, width, 1)
    return batch_size * (sum(policy) + 2 * sum(critic) + learning(policy) + 2 * learning(critic) + 4 * sum(critic))


Q_NETWORK = mlp(4, 256, 256, 2)
NATURE = [400 * 256 * 32, 81 * 512 * 64, 49 * 576 * 64, 3136 * 512, 512 * 7]
STEPS: dict[str, tuple[Callable[[], float], int]] = {  # an env's seconds, and multiplications, for each step
    "ppo_cartpole": (lambda: cartpole(32), actor_critic(4, 2, epochs=4, valued=True)),
    "ppo_halfcheetah": (halfcheetah, actor_critic(17, 6, epochs=10, valued=True)),
    "impala_cartpole": (lambda: cartpole(256), actor_critic(4, 2, epochs=1, valued=False)),
    "impala_pong": (pong, sum(NATURE) + learning(NATURE)),
    "sac_halfcheetah": (halfcheetah, sac(17, 6, 256, 256)),
    "sac_pendulum": (lambda: env_seconds(gymnasium.make_vec("Pendulum-v1", 2, "sync"), 200), sac(3, 1, 64, 100)),
    "dqn_cartpole": (lambda: cartpole(4), 128 * (sum(Q_NETWORK) + learning(Q_NETWORK)) // 4),
    "collect_vmas": (simple_spread, 3 * sum(mlp(14, 64, 64, 2))),
}


def limit(work: str) -> float:
    """Steps a second on all cores. For GAE, one core reads its inputs; for solving, it is the seconds of imports."""
    use_one_thread()
    if work == "solve_cartpole":
        return seconds_of(lambda: subprocess.run([sys.executable, "-c", "import gymnasium, torch"], check=True), 1)
    if work == "gae":
        a, b, c, out = np.ones((4, 10**6), np.float32)
        return len(out) / seconds_of(lambda: np.add(np.add(a, b, out=out), c, out=out), 20)
    env, multiplications = STEPS[work]
    return usable_cpus() / (env() + multiplications / multiplications_a_second())


if __name__ == "__main__":
    for name in [*STEPS, "gae", "solve_cartpole"]:
        print(f"{name}: {limit(name):,.1f}")
