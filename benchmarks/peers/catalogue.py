"""The peers: what each needs, which works it runs, and the settings that could be its fastest on two cores.

A setting's name is its switches, which the peer's script explains, and then `t` and the number of threads. Settings
that are slower on every machine that has been tried are left out.
"""

import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Peer:
    name: str
    script: Path
    venv: str  # Peers that name the same one share it, and have the same requirements.
    requirements: tuple[str, ...]
    settings: Mapping[str, tuple[str, ...]]  # by work


TORCH = "torch==2.13.0"
ENVPOOL = "envpool==1.2.5"
MUJOCO = "mujoco==4.2.0"
GYMNASIUM = ("numpy==2.4.6", "gymnasium[mujoco]==1.4.0")
CURRENT = (
    *(TORCH, ENVPOOL, MUJOCO, *GYMNASIUM, "vmas==1.5.2"),
    *("stable-baselines3==2.9.2", "rl-games==1.6.5", "torchrl==0.15.0", "tensordict==0.15.7"),
)

PEERS = (
    Peer(
        "SB3",
        HERE / "run_sb3.py",
        "current",
        CURRENT,
        {
            "ppo_cartpole": ("vector-t1", "vector-t2"),
            "ppo_halfcheetah": ("envpool-t1", "envpool-t2"),
            "sac_halfcheetah": ("g4-t2",),
            "sac_pendulum": ("envpool-g16-t1",),
            "dqn_cartpole": ("vector-g16-t1", "vector-g16-t2"),
            "solve_cartpole": ("zoo-vector-t1",),
        },
    ),
    Peer(
        "SBX",
        HERE / "run_sbx.py",
        "sbx",
        (TORCH, ENVPOOL, MUJOCO, *GYMNASIUM, "stable-baselines3==2.9.2", "jax==0.10.2", "sbx-rl==0.28.0"),
        {
            "ppo_cartpole": ("vector-t1", "vector-t2"),
            "ppo_halfcheetah": ("envpool-t1", "envpool-t2"),
            "sac_halfcheetah": ("envpool-g16-t2", "envpool-g64-t2"),
            "sac_pendulum": ("envpool-g64-t1", "envpool-g64-t2"),
            "dqn_cartpole": ("vector-g64-t1", "vector-g64-t2"),
            "solve_cartpole": ("zoo-vector-t1", "zoo-vector-t2"),
        },
    ),
    Peer(
        "RLtools",
        HERE / "run_rltools.py",
        "rltools",
        (MUJOCO, *GYMNASIUM, "rltools[mkl]==2.2.1"),
        {
            "ppo_halfcheetah": ("t1", "fast-t1", "fast-mkl-t1"),
            "sac_halfcheetah": ("t1", "t2", "mkl-t2"),
            "sac_pendulum": ("t1", "mkl-t1"),
        },
    ),
    Peer(
        "rl-games",
        HERE / "run_rl_games.py",
        "current",
        CURRENT,
        {
            "ppo_cartpole": ("vector-t1", "vector-compile-t2"),
            "ppo_halfcheetah": ("envpool-t1",),
            "solve_cartpole": ("vector-t1",),
        },
    ),
    Peer(
        "Sample Factory",
        HERE / "run_sample_factory.py",
        "sample_factory",
        (TORCH, ENVPOOL, "numpy==1.26.4", "gymnasium==0.29.1", "opencv-python==4.11.0.86", "sample-factory==2.1.1"),
        {
            "impala_cartpole": ("envpool-serial-t2", "envpool-w1-t1"),
            "impala_pong": ("envpool-serial-t2", "envpool-w1-t1", "envpool-w2-t1"),
        },
    ),
    Peer(
        "TorchRL",
        HERE / "run_torchrl.py",
        "current",
        CURRENT,
        {
            "ppo_cartpole": ("vector-t2", "vector-compile-t2"),
            "sac_halfcheetah": ("envpool-compile-t2",),
            "sac_pendulum": ("envpool-t1", "envpool-compile-t1"),
            "dqn_cartpole": ("vector-t1", "vector-t2"),
            "gae": ("loop-t1", "loop-t2"),
            "collect_vmas": ("t2", "compile-t2"),
        },
    ),
    Peer(
        "RLlib",
        HERE / "run_rllib.py",
        "rllib",
        (
            TORCH,
            MUJOCO,
            "numpy==2.4.6",
            "gymnasium[mujoco]==1.2.2",
            "ale-py==0.12.1",
            "psutil==7.2.2",
            "ray[rllib]==2.61.0",
        ),
        {
            "ppo_cartpole": ("w2-t1",),
            "impala_cartpole": ("w2-t1",),
            "impala_pong": ("w1-t1", "w1-t2"),
            "sac_halfcheetah": ("t2",),
            "solve_cartpole": ("tuned-t1",),
        },
    ),
)


def install(peer: Peer, root: Path) -> Path:
    """Makes the peer's environment under `root`, unless it is there with these requirements. Gives its Python."""
    venv = root.absolute() / peer.venv
    python, record = venv / "bin" / "python", venv / "requirements.txt"
    wanted = "\n".join(peer.requirements) + "\n"
    if not (python.exists() and record.exists() and record.read_text() == wanted):
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *peer.requirements], check=True)
        record.write_text(wanted)
    return python
