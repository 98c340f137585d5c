"""Trains job.json on three Ray nodes, and sends SIGTERM to a node with only actors and then to the learner's.

Run it only in a network namespace of its own. The job's env must crawl while the file `slow` exists.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
from rig import TROUPER, rows, wait_until

from trouper.runtime import embedded
from trouper.runtime.cluster import connected


def events(kind):
    return [event for event in rows("run", "events") if event["event"] == kind]


def main():
    with embedded.embedded_head(workers=0, gpus=0, bytes_in_flight=0) as head:
        address, variables = head.address(), os.environ | embedded._SETTINGS | {"RAY_AUTH_TOKEN": head.token}
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
        start = [Path(sys.executable).with_name("ray"), "start", "--block", f"--address={address}", "--num-cpus=2"]
        start += [f"--object-store-memory={80 * 2**20}", "--node-ip-address=127.0.0.1"]
        nodes = {}
        with connected(address, loopback=True, token=head.token) as cluster:
            for count in (1, 2, 3):
                node = psutil.Popen(start, env=variables)
                nodes[node.pid] = node
                wait_until(lambda count=count: cluster.cpus() == 2 * count, 60)
        runner = subprocess.Popen([*TROUPER, "train", "job.json", "--out", "run", "--ray", address], env=variables)

        def nodes_of(role):
            pids = [event["pid"] for event in events("started") if event["role"] == role]
            parents = (parent for pid in filter(psutil.pid_exists, pids) for parent in psutil.Process(pid).parents())
            return {parent.pid for parent in parents} & nodes.keys()

        def stop(pid):
            saved = len(events("checkpoint"))
            nodes[pid].send_signal(signal.SIGTERM)
            nodes[pid].wait(60)
            wait_until(lambda: len(events("checkpoint")) > saved + 1)

        wait_until(lambda: events("checkpoint"))
        stop(min(nodes_of("actor") - nodes_of("learner")))
        stop(min(nodes_of("learner")))
        Path("slow").unlink()
        sys.exit(runner.wait())


if __name__ == "__main__":
    main()
