"""Kills a run's processes at seeded random moments, and fails unless it ends as an undisturbed run does. For Linux."""

import argparse
import ctypes
import json
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any

import psutil

HERE = Path(__file__).parent
SMALL = {"shards": 3, "envs_per_shard": 3, "length": 16}
LEAGUE = {"scheme": "alphastar", "snapshot_every_steps": 500, "exploiter_timeout_steps": 1000, "pool_size": 6}
SAC = {"name": "sac", "batch_size": 32, "warmup_steps": 200, "updates_per_step": 0.1}
JOBS: dict[str, dict[str, Any]] = {
    "ppo": {"env": "Hopper-v5", "evaluation": {"every_steps": 1500, "episodes": 2}},
    "impala": {"env": "CartPole-v1", "algorithm": "impala", "rollout": {**SMALL, "lag": 2}},
    "sac": {
        "env": "Pendulum-v1",
        "algorithm": SAC,
        "network": {"hidden": [32, 32]},
        "replay": {"prioritized": True, "shards": 2, "capacity": 3000, "n_step": 2},
    },
    "league": {"env": {"source": "openspiel", "id": "leduc_poker"}, "league": LEAGUE, "rollout": {**SMALL, "lag": 1}},
    "pettingzoo": {"env": {"source": "pettingzoo", "id": "classic/tictactoe-v3"}, "league": LEAGUE},
    "vmas": {
        "env": {"source": "vmas", "id": "simple_spread", "kwargs": {"max_steps": 21}},
        "algorithm": "mappo",
        "rollout": {**SMALL, "shards": 2},
        "resources": {"actors": 1},
    },
    "tensor": {"env": {"source": "tensor", "id": "Pendulum-v1"}, "resources": {"actors": 1, "learners": 2}},
    "atari": {
        "env": "ALE/Pong-v5",
        "algorithm": "impala",
        "network": {"encoder": "flat", "hidden": [4]},
        "rollout": {**SMALL, "shards": 2},
    },
    "np-random": {"env": {"factory": "odd_envs:Drifter"}, "module_paths": [str(HERE)]},
}
MAY_BE_INEXACT = {"np-random"}
MOMENTS = ("training", "training", "a checkpoint", "start-up")
_PR_SET_CHILD_SUBREAPER = 36
_PATIENCE_SECONDS = 180


def rows(path: Path) -> list[dict[str, Any]]:
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("}\n")]


def outcome(run: Path) -> tuple[str, list[dict[str, Any]]]:
    timings = ("seconds", "_per_second", "_busy")
    timeless = [{k: v for k, v in row.items() if not k.endswith(timings)} for row in rows(run / "metrics.jsonl")]
    return json.loads((run / "summary.json").read_text())["weights_sha256"], timeless


def living() -> list[psutil.Process]:
    """Everything that this process started, orphans included."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            found += [process] * (process.status() != psutil.STATUS_ZOMBIE)
    return found


class Victim:
    """A run that goes on until it is stopped."""

    def __init__(self, job: Path, run: Path) -> None:
        self.run, self.log = run, run.with_suffix(".log")
        self.launch("train", str(job), "--out", str(run))

    def launch(self, *words: str) -> None:
        with self.log.open("a") as log:
            self.process = subprocess.Popen([sys.executable, "-m", "trouper", *words], stdout=log, stderr=log)
        self.since = time.time()

    def await_(self, what: str, condition: Callable[[], Any], pause: float = 0.02) -> Any:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (found := condition()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"the run ended or hung while waiting for {what}\n{self.log.read_text()[-3000:]}")
            time.sleep(pause)
        return found

    def events(self, *kinds: str) -> list[dict[str, Any]]:
        return [event for event in rows(self.run / "events.jsonl") if event["event"] in kinds]

    def await_health(self) -> None:
        """Until it has started something since the last kill, and then saved a checkpoint."""

        def healthy() -> bool:
            started = max((event["time"] for event in self.events("started")), default=0)
            return self.since < started < max((event["time"] for event in self.events("checkpoint")), default=0)

        self.await_("it to recover", healthy)

    def pids(self, role: str, since: float = 0) -> list[int]:
        alive = {process.pid for process in living()}
        started = (event for event in self.events("started") if event["role"] == role and event["time"] > since)
        return [event["pid"] for event in started if event["pid"] in alive]

    def kill(self, pid: int) -> None:
        self.since = time.time()
        with suppress(psutil.NoSuchProcess):
            psutil.Process(pid).kill()
        if pid == self.process.pid:
            self.process.wait()
            self.launch("resume", str(self.run))


def strike(victim: Victim, role: str, moment: str, chance: random.Random) -> list[tuple[str, str]]:
    """Gives the role and the moment of each kill."""
    victim.await_health()
    if moment != "start-up":
        pid = chance.choice(victim.pids(role))
        time.sleep(chance.uniform(0, 0.3))
        if moment == "a checkpoint":
            victim.await_(moment, (victim.run / "checkpoints/.draft").exists, pause=0)
        victim.kill(pid)
        return [(role, moment)]
    victim.kill(chance.choice(victim.pids("learner")))
    if role == "runner":
        time.sleep(chance.uniform(0, 4))
        victim.kill(victim.process.pid)
    elif role == "learner":  # It is known by its title, since it is recorded only once it is up.
        victim.await_("the next parameter server", lambda: victim.pids("parameter_server", victim.since))
        building = [process for process in living() if "Host.build" in " ".join(process.cmdline())]
        victim.kill(chance.choice(building).pid if building else victim.await_(role, lambda: victim.pids(role))[-1])
    else:
        victim.kill(chance.choice(victim.await_(role, lambda: victim.pids(role, victim.since))))
    return [("learner", "training"), (role, moment)]


def try_job(name: str, kills: int, seed: int, folder: Path) -> tuple[list[tuple[str, str]], str]:
    """Gives the kills, and the verdict."""
    job = {"steps": 10**9, "seed": seed, "rollout": SMALL, "resources": {"actors": 2}, **JOBS[name]}
    (file := folder / "job.json").write_text(json.dumps(job | {"checkpoint": {"every_steps": 1000}}))
    chance, victim, done = random.Random(f"{name} {seed}"), Victim(file, folder / "killed"), []
    roles = ["actor", "actor", "learner", "parameter_server", "runner", *["replay"] * ("replay" in job)]
    try:
        for role in cycle(chance.sample(roles, len(roles))):
            if len(done) >= kills:
                break
            done += strike(victim, role, chance.choice(MOMENTS), chance)
        victim.await_health()
        victim.process.send_signal(signal.SIGTERM)
        victim.process.wait(_PATIENCE_SECONDS)
    finally:
        victim.process.kill()
    steps = f"steps={victim.events('checkpoint')[-1]['env_steps'] + 500}"
    for words in (("resume", victim.run), ("train", file, "--out", folder / "calm")):
        victim.launch(*map(str, words), steps, "resources.actors=0")
        if victim.process.wait():
            sys.exit(victim.log.read_text()[-3000:])
    if left := psutil.wait_procs(living(), timeout=15)[1]:
        return done, f"FAILED: left behind {left}"
    exact = json.loads((victim.run / "summary.json").read_text())["exact"]
    if not exact:
        return done, "says that it is inexact" if name in MAY_BE_INEXACT else "FAILED: inexact"
    return done, "same" if outcome(victim.run) == outcome(folder / "calm") else "FAILED: differs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=12, help="at least, for each job")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a regular expression that picks jobs")
    options, roles, moments, failed = parser.parse_args(), Counter[str](), Counter[str](), False
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    print("| Job | Kills | Weights and rows |\n|---|---|---|")
    for name in (name for name in JOBS if re.search(options.only, name)):
        with tempfile.TemporaryDirectory() as folder:
            kills, verdict = try_job(name, options.kills, options.seed, Path(folder))
        print(f"| {name} | {len(kills)} | {verdict} |", flush=True)
        roles.update(role for role, _ in kills)
        moments.update(moment for _, moment in kills)
        failed |= verdict.startswith("FAILED")
    print(f"\n{roles.total()} kills, of {dict(roles)}, during {dict(moments)}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
