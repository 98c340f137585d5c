"""Times PPO and SAC on a GPU: with CUDA graphs, without, and as plain eager PyTorch. Without a GPU it does nothing.

It also times IMPALA's ResNet on Atari, with central inference and with the policy on the actors' CPUs.
"""

import argparse
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import plain
import torch
from timing import spread

import trouper
from trouper.machine import usable_cpus

PPO_TARGET, SAC_TARGET, CENTRAL_TARGET = 20_000_000, 3000, 3  # on an H100


def jobs(scale: float) -> tuple[trouper.Job, trouper.Job]:
    envs = max(4, round(16384 * scale))
    ppo = trouper.Job(
        env={"source": "tensor", "id": "CartPole-v1"},
        algorithm={"name": "ppo", "epochs": 4, "minibatches": 4},
        rollout={"shards": 1, "envs_per_shard": envs, "length": 32},
        steps=envs * 32 * max(6, round(200 * scale)),
    )
    sac = trouper.Job(
        env={"source": "tensor", "id": "Pendulum-v1"},
        algorithm={"name": "sac", "batch_size": 256, "warmup_steps": 0, "updates_per_step": max(scale, 1 / 128)},
        rollout={"shards": 1, "envs_per_shard": 64, "length": 4},
        replay={"on_device": True},
        steps=256 * max(6, round(60 * scale)),
    )
    return ppo, sac


def atari_job(scale: float, inference: str) -> trouper.Job:
    """Each actor has two shards, and the learner and the server have a CPU each."""
    actors = max(1, usable_cpus() - 2) if scale >= 1 else 0
    shards, envs, length = 2 * max(1, actors), max(1, round(16 * scale)), max(2, round(32 * scale))
    return trouper.Job(
        env="ALE/Pong-v5",
        algorithm={"name": "impala", "minibatches": 2},
        network={"encoder": "resnet"},
        rollout={"shards": shards, "envs_per_shard": envs, "length": length, "inference": inference},
        resources={"actors": actors},
        steps=shards * envs * length * max(4, round(12 * scale)),
    )


def run_trouper(counted: str, job: trouper.Job, device: str, **resources: object) -> float:
    """`counted` per second, over the second half of a run: envs, logging and checkpoints included."""
    with tempfile.TemporaryDirectory() as out:
        overrides = {f"resources.{key}": value for key, value in {"device": device, **resources}.items()}
        trouper.train(job, out, overrides=overrides, progress=False)
        rows = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    first, last = rows[len(rows) // 2], rows[-1]
    return (last[counted] - first[counted]) / (last["seconds"] - first["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--scale", type=float, default=1, help="below 1, shrinks the work, to try the script itself")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: torch sees no GPU.")
        return
    torch.backends.cuda.matmul.fp32_precision = "tf32"  # for the plain code, as Trouper's default is
    ppo, sac = jobs(options.scale)
    works = {
        "PPO, steps/s": (ppo, PPO_TARGET, "env_steps", plain.ppo_steps_per_second),
        "SAC, updates/s": (sac, SAC_TARGET, "updates", plain.sac_updates_per_second),
    }
    print(f"{torch.cuda.get_device_name() if options.device == 'cuda' else 'CPU'}, torch {torch.__version__}\n")
    print("| | Target on an H100 | Graphs | Eager | Plain PyTorch | Graphs / plain |\n|---|---|---|---|---|---|")
    for name, (job, target, counted, run_plain) in works.items():
        runs = [partial(run_trouper, counted, actors=0, graphs=graphs) for graphs in (True, False)] + [run_plain]
        turns = []
        for _ in range(options.repeats):
            turns.append([run(job, options.device) for run in runs])
            print(f"{name}: {turns[-1]}", file=sys.stderr)
        cells = [spread(list(rates), ",.0f") for rates in zip(*turns, strict=True)]
        print(f"| {name} | {target:,} | {' | '.join(cells)} | {spread([a / c for a, _, c in turns], '.2f')} |")
    each = [atari_job(options.scale, inference) for inference in ("central", "actors")]
    turns = [[run_trouper("env_steps", job, options.device) for job in each] for _ in range(options.repeats)]
    cells = [spread(list(rates), ",.0f") for rates in zip(*turns, strict=True)]
    print("\n| | Target on an H100 | Central | On the actors | Central / actors |\n|---|---|---|---|---|")
    ratio = spread([central / actors for central, actors in turns], ".2f")
    print(f"| IMPALA's ResNet on Pong, steps/s | {CENTRAL_TARGET} times | {' | '.join(cells)} | {ratio} |")


if __name__ == "__main__":
    main()
