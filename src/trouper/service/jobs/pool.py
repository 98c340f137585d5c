"""Counting the CPUs, GPUs and memory that jobs share, and asking a cluster's autoscaler for more."""

import json
import selectors
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trouper.service.jobs.server_context import ServerContext, python
from trouper.service.jobs.subprocesses import kill_group
from trouper.service.scheduling.stock import Stock

_SECONDS_AT_FIRST, _SECONDS_OF_SILENCE, _LONGEST_PAUSE_SECONDS = 30, 10, 10


class Pool:
    """This machine is counted once. A process of its own follows a cluster, and starts again if it ends."""

    def __init__(self, context: ServerContext) -> None:
        """Waits a while for the first count."""
        self._context, self._name = context, "the cluster" if context.ray else socket.gethostname()
        self.stock = Stock(self._name, problem=f"{self._name} has yet to answer")
        self.wanted: list[tuple[dict[str, float], int]] = []  # Ray's bundles of resources, each with how many
        self._counted = threading.Event()
        threading.Thread(target=self._follow, name="cluster-monitor", daemon=True).start()
        self._counted.wait(_SECONDS_AT_FIRST)

    def _follow(self) -> None:
        pause = 1.0
        while self._context.ray or self.stock.problem:
            heard = None
            with suppress(OSError):
                for heard in self._counts():
                    self._note(heard)
            if not heard or (self._context.ray and "problem" not in heard):
                self._note({"problem": f"{self._name} gives no answer"})
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS) if not heard or "problem" in heard else 1
            time.sleep(pause)

    def _counts(self) -> Iterator[dict[str, Any]]:
        command, seconds = (
            python("trouper.service.jobs.cluster_monitor", *filter(None, [self._context.ray])),
            _SECONDS_AT_FIRST,
        )
        pipe, environment = subprocess.PIPE, self._context.secrets.environment()
        with subprocess.Popen(
            command, 0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment, start_new_session=True
        ) as process:
            assert process.stdin
            assert process.stdout
            try:
                with selectors.DefaultSelector() as selector:
                    selector.register(process.stdout, selectors.EVENT_READ)
                    while selector.select(seconds) and (line := process.stdout.readline()).endswith(b"\n"):
                        yield json.loads(line)
                        seconds = _SECONDS_OF_SILENCE
                        with suppress(BrokenPipeError):  # It has counted once, and ended.
                            process.stdin.write(json.dumps(self.wanted).encode() + b"\n")
            finally:
                kill_group(process)

    def _note(self, count: dict[str, Any]) -> None:
        stock = Stock(self._name, **count)
        stock = replace(stock, problem=self._context.secrets.hidden(stock.problem))
        self.stock = replace(stock, cpus=self._context.limits.cpus or stock.cpus) if stock.cpus else stock
        self._counted.set()
