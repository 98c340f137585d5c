"""Feeds Trouper mangled job files or manifests. Any error but its own two ends this program with a traceback.

Usage: python fuzzing.py jobs|manifests SEED CASES
"""

import faulthandler
import json
import logging
import random
import re
import resource
import shutil
import sys
from collections import Counter
from pathlib import Path

import yaml
from rig import KUHN, replay_job, small_job, train

import trouper
from trouper.api.training import check
from trouper.storage.checkpoints import _digest

MOST_BYTES, MOST_SECONDS = 3 * 2**30, 60  # the latter for one case
VALUES = [None, True, -1, 0, 1, 3, 2**20, 10**30, 0.5, 1e308, float("nan"), "", "auto", "../x", "\0", "é" * 300, [], {}]
VALUES += [[[]], [0], [2**40], {"$array": "x"}, {"$array": []}, {"start": 1}, [{"count": 10**9}]]
TOKENS = [
    *"{}[]:,-?&*!|>'\"%@`#\t\n\0\ufeff",
    "&a [*a]",
    "<<: *a",
    "!!python/name:os.getcwd",
    "---",
    "9" * 5000,
    "[" * 999,
]
JOBS = [
    small_job("CartPole-v1", evaluation={"episodes": 2}, checkpoint={"every_steps": 128}),
    replay_job("sac", "Pendulum-v1", replay={"prioritized": True, "capacity": 999}, checkpoint={"every_steps": 128}),
    small_job(KUHN, league={}, algorithm="impala", checkpoint={"every_steps": 128}),
]


def places(data):
    for key in data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ():
        yield data, key
        yield from places(data[key])


def mangle_data(data, chance):
    parent, key = chance.choice(list(places(data)))
    if chance.random() < 0.15:
        del parent[key]
    else:
        parent[key] = chance.choice(VALUES)
    return data


def mangle_text(text, chance):
    words = re.split(r"(\s+|[:,])", text)
    for _ in range(chance.randint(1, 3)):
        words[chance.randrange(len(words))] = chance.choice(["", chance.choice(words), chance.choice(TOKENS)])
    content = "".join(words).encode(chance.choice(["utf-8"] * 9 + ["utf-16"]))
    return content[: chance.randrange(len(content))] if chance.random() < 0.1 else content


def jobs(chance):
    texts = [check(job) for job in JOBS]
    while text := chance.choice(texts):
        as_data = yaml.safe_dump(mangle_data(yaml.safe_load(text), chance)).encode()
        Path("job.yaml").write_bytes(as_data if chance.random() < 0.6 else mangle_text(text, chance))
        yield lambda: check("job.yaml")


def manifests(chance):
    """A resume must pass over a damaged one. A forged one, whose checksum is right, must not crash `load_policy`."""
    expected = [train(job, f"whole-{i}").weights_sha256 for i, job in enumerate(JOBS)]

    def resume():
        assert trouper.resume("run", progress=False).weights_sha256 == expected[which]

    while True:
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree(f"whole-{(which := chance.randrange(len(JOBS)))}", "run")
        file, kind = max(Path("run").glob("checkpoints/step-*/manifest.json")), chance.random()
        data = json.loads(text := file.read_text())
        if kind < 0.2:
            file.write_bytes(
                mangle_text(text, chance) if kind < 0.1 else json.dumps(mangle_data(data, chance)).encode()
            )
            yield resume
        else:
            state, _ = data.pop("state"), data.pop("sha256")
            data = {"state": state, **mangle_data(data, chance)}
            file.write_text(json.dumps({**data, "sha256": _digest(data)}))
            yield lambda step=file.parent.name[5:]: trouper.load_policy("run", checkpoint=step)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    logging.disable()
    cases, outcomes = {"jobs": jobs, "manifests": manifests}[sys.argv[1]](random.Random(sys.argv[2])), Counter()
    for _, case in zip(range(int(sys.argv[3])), cases, strict=False):
        faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
        try:
            case()
            outcomes["taken"] += 1
        except (trouper.JobError, trouper.RunError) as error:
            if not 10 < len(str(error)) < 3000 or "MemoryError" in str(error):
                raise
            outcomes["refused"] += 1
    print(json.dumps(outcomes))
