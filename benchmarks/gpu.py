"""Times PPO and SAC on a GPU: with CUDA graphs, without, and as plain eager PyTorch. Without a GPU it does nothing."""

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

PPO_TARGET, SAC_TARGET = 10_000_000, 1500  # on an H100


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


def run_trouper(counted: str, job: trouper.Job, device: str, graphs: bool) -> float:
    """`counted` per second, over the second half of a run: envs, logging and checkpoints included."""
    with tempfile.TemporaryDirectory() as out:
        resources = {"resources": {"actors": 0, "device": device, "graphs": graphs}}
        trouper.train(job, out, overrides=resources, progress=False)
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
        runs = [partial(run_trouper, counted, graphs=graphs) for graphs in (True, False)] + [run_plain]
        turns = []
        for _ in range(options.repeats):
            turns.append([run(job, options.device) for run in runs])
            print(f"{name}: {turns[-1]}", file=sys.stderr)
        cells = [spread(list(rates), ",.0f") for rates in zip(*turns, strict=True)]
        print(f"| {name} | {target:,} | {' | '.join(cells)} | {spread([a / c for a, _, c in turns], '.2f')} |")


if __name__ == "__main__":
    main()
