"""A container's first process: it keeps one Ray node running, and joins again when the head has been replaced.

Usage: node.py head | node.py worker HEAD | node.py driver HEAD COMMAND...

HEAD is HOST:PORT. Only a worker offers CPUs, GPUs and memory; NODE_CPUS says how many CPUs, if not all. A driver's node
lets COMMAND use the cluster, and lasts as long as that. A secret NAME may be given as a file, in NAME_FILE.

On SIGTERM, a worker tells the cluster that it is leaving, and waits until its runs have moved their workers elsewhere.
"""

import os
import resource
import shutil
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from trouper.machine import usable_cpus, usable_memory

HEAD_PORT, NODE_PORT = 6379, 6380
_SECRETS = "RAY_AUTH_TOKEN", "TROUPER_REDIS"
_FOR_THE_COMMAND_ALONE = "TROUPER_", "AWS_", "WANDB_"
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # or the head would still report, once, that it is not to report
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_worker_niceness": "0",
    # A node is given up after about 20 s of silence, and the head after 15 s. Ray would wait a minute for each.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "3000",
    "RAY_health_check_failure_threshold": "5",
    "RAY_gcs_rpc_server_reconnect_timeout_s": "15",
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "25",  # since the shortest notice for a spot instance is 30 s
}
_PAUSE_SECONDS, _SECONDS_TO_LEAVE = 0.5, 5
_SCRATCH = Path(os.environ.get("RAY_TMPDIR", "/tmp"), "ray")


class Children:
    """A container's first process inherits every orphan, and must reap them."""

    def __init__(self) -> None:
        self.statuses: dict[int, int | None] = {}

    def start(self, command: list[str], environment: dict[str, str]) -> int:
        self.statuses[pid := os.posix_spawnp(command[0], command, environment, setsid=True)] = None
        return pid

    def running(self, pid: int) -> bool:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self.statuses:
                    self.statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
        return self.statuses[pid] is None


class Node:
    def __init__(self, children: Children, flags: list[str]) -> None:
        shutil.rmtree(_SCRATCH, ignore_errors=True)  # or the logs of past clusters would pile up
        own = {name: value for name, value in os.environ.items() if not name.startswith(_FOR_THE_COMMAND_ALONE)}
        command = ["ray", "start", "--block", *flags]
        self._children, self._pid = children, children.start(command, own)
        self._raylet: psutil.Process | None = None

    def is_up(self) -> bool:
        """`ray start --block` goes on waiting after a raylet that has lost its head."""
        if not self._children.running(self._pid):
            return False
        with suppress(psutil.Error):
            if not self._raylet and (
                found := [p for p in psutil.Process(self._pid).children() if p.name() == "raylet"]
            ):
                self._raylet = found[0]
                print(f"the Ray node has started, with its logs in {_SCRATCH}", file=sys.stderr)
        return not self._raylet or _lives(self._raylet)

    def drain(self) -> None:
        """`ray start` marks its node as draining. Its raylet ends once it has no workers, or the time is up."""
        deadline = time.monotonic() + float(os.environ["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        with suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGTERM)
        while self._raylet and self.is_up() and time.monotonic() < deadline:
            time.sleep(0.1)

    def leave(self) -> None:
        """A raylet that is asked to stop tells the head, so jobs needn't wait to find out."""
        deadline, members = time.monotonic() + _SECONDS_TO_LEAVE, []
        with suppress(psutil.Error):
            members = psutil.Process(self._pid).children(recursive=True)
            if self._raylet:
                self._raylet.terminate()
        while self._raylet and _lives(self._raylet) and time.monotonic() < deadline:
            time.sleep(0.1)
        for member in members:
            with suppress(psutil.Error):
                member.kill()
        with suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGKILL)


def _lives(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def flags_of(role: str, head: str) -> list[str] | None:
    """None while the head doesn't answer."""
    if role == "head":
        address = socket.gethostbyname(socket.gethostname())
        flags = ["--head", f"--port={HEAD_PORT}", "--include-dashboard=false", "--no-monitor"]
    else:
        host, _, port = head.rpartition(":")
        try:
            with socket.create_connection((host, int(port)), timeout=2) as connection:
                address, flags = connection.getsockname()[0], [f"--address={head}"]
        except OSError:
            return None
    store = max(80 * 2**20, min(int(0.9 * shutil.disk_usage("/dev/shm").total), int(0.3 * usable_memory())))
    if role == "worker":
        flags += [f"--num-cpus={os.environ.get('NODE_CPUS') or usable_cpus()}"]
        flags += [f"--memory={int(0.9 * usable_memory()) - store}"]
    else:
        flags += ["--num-cpus=0", "--num-gpus=0", "--memory=0"]
    return [
        *flags,
        f"--node-ip-address={address}",
        f"--node-manager-port={NODE_PORT}",
        f"--object-store-memory={store}",
        "--include-log-monitor=false",
        "--disable-usage-stats",
    ]


def prepare() -> None:
    for name in _SECRETS:
        if file := os.environ.pop(f"{name}_FILE", None):
            os.environ.setdefault(name, Path(file).read_text().strip())
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # Each of Ray's workers holds many connections.
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2**16), most_files))
    os.environ.update(_SETTINGS | dict(os.environ))
    # Without this file, the head asks cloud metadata addresses where it is, even with usage statistics off.
    Path.home().mkdir(parents=True, exist_ok=True)
    (Path.home() / "ray_bootstrap_config.yaml").write_text("{}\n")


def main() -> int:
    role, head, *command = [*sys.argv[1:], "", ""][: max(2, len(sys.argv) - 1)]
    if (role, head.rpartition(":")[2].isdigit(), bool(command)) not in (
        ("head", False, False),
        ("worker", True, False),
        ("driver", True, True),
    ):
        sys.exit(__doc__)
    prepare()
    children, signals, node, waiting = Children(), list[int](), None, False
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: signals.append(number))
    companion = children.start(command, dict(os.environ)) if command else None
    while children.running(companion) if companion else not signals:
        if companion and signals:  # It needs the node until it has ended.
            os.kill(companion, signals.pop())
        if node and not node.is_up():
            print("the Ray node has ended, and starts again", file=sys.stderr)
            node.leave()
            node = None
        elif not node and (flags := flags_of(role, head)):
            node, waiting = Node(children, flags), False
        elif not node and not waiting:
            print(f"waiting for Ray's head at {head}", file=sys.stderr)
            waiting = True
        time.sleep(_PAUSE_SECONDS)
    if node:
        if role == "worker":
            node.drain()
        node.leave()
    return abs(children.statuses[companion] or 0) if companion else 0


if __name__ == "__main__":
    sys.exit(main())
