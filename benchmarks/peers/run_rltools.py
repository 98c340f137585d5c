"""RLtools, through its Python interface. Switches: `mkl` (else OpenBLAS); `fast` for its approximation of tanh.

It takes only Box actions, and steps Gymnasium's envs one at a time. It needs g++ and OpenBLAS's headers, and compiles
each work once, into the system's temporary folder.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from protocol import SAC_WORKS, Result, SacWork, Setting, Window, run

FOR_EVER = 10**9


def make_env(name: str) -> Any:
    import gymnasium
    import numpy as np

    env = gymnasium.make(name, disable_env_checker=True)
    if np.all(env.action_space.high == 1):
        return env
    return gymnasium.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))


def compiled(algorithm: str, env: str, setting: Setting, **options: Any) -> Any:
    if not setting.has("mkl"):
        os.environ["RL_TOOLS_DISABLE_MKL"] = "1"
    import rltools

    name = "_".join([sys.argv[1], *sorted(setting.switches)])
    build: Callable[..., Any] = getattr(rltools, algorithm)
    return build(
        partial(make_env, env), interface_name=name, enable_evaluation=False, force_blas=True, **options
    ).State(0)


def sac(work: SacWork, setting: Setting, seconds: float) -> Result | None:
    state = compiled(
        "SAC",
        work.env,
        setting,
        **dict.fromkeys(("ACTOR_BATCH_SIZE", "CRITIC_BATCH_SIZE"), work.batch_size),
        **dict.fromkeys(("ACTOR_HIDDEN_DIM", "CRITIC_HIDDEN_DIM"), work.width),
        N_WARMUP_STEPS=500,
        STEP_LIMIT=FOR_EVER,
        REPLAY_BUFFER_CAP=1_000_000,
        OPTIMIZER_ALPHA=3e-4,
    )
    window, steps = Window(seconds), 0
    while steps <= 500 or not window.finished(steps, steps - 500):
        state.step()
        steps += 1
    return window.result


def ppo_halfcheetah(setting: Setting, seconds: float) -> Result | None:
    activation = "FAST_TANH" if setting.has("fast") else "TANH"
    state = compiled(
        "PPO",
        "HalfCheetah-v5",
        setting,
        **dict.fromkeys(("ACTOR_ACTIVATION_FUNCTION", "CRITIC_ACTIVATION_FUNCTION"), activation),
        N_ENVIRONMENTS=16,
        ON_POLICY_RUNNER_STEPS_PER_ENV=128,
        BATCH_SIZE=512,
        N_EPOCHS=10,
        STEP_LIMIT=FOR_EVER,
        OPTIMIZER_ALPHA=3e-4,
    )
    window, rounds = Window(seconds), 0
    while not (rounds and window.finished(2048 * rounds, 40 * rounds)):
        state.step()
        rounds += 1
    return window.result


def tune(threads: int) -> None:
    os.environ |= dict.fromkeys(("MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), str(threads))


if __name__ == "__main__":
    run({"ppo_halfcheetah": ppo_halfcheetah} | {name: partial(sac, work) for name, work in SAC_WORKS.items()}, tune)
