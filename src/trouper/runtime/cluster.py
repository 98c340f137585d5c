"""Workers as Ray actors."""

import logging
import os
import signal
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants
from ray._private.state import available_resources_per_node, state
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]
from ray.exceptions import (
    ActorUnschedulableError,
    AuthenticationError,
    LocalRayletDiedError,
    NodeDiedError,
    ObjectLostError,
    OutOfMemoryError,
    RayActorError,
    RayError,
    RayTaskError,
    RpcError,
)
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from trouper.devices.settings import why_no_gpu
from trouper.envs.watchdog import exit_if_stuck
from trouper.errors import ClusterLost, EnvFault, JobError, NoCluster, RetryableError, RunError, WorkerLost, gpu_failure
from trouper.machine import collect_garbage_seldom
from trouper.runtime.base import ANY_NODE, EACH_NODE, Future, Node, Process, Worker
from trouper.runtime.monitor import Monitor, WatchedWorker
from trouper.runtime.probe import ProbeRequest, ProbeResult, WorkerProcess, capture_output, probe

_CLOSE_SECONDS, _STOP_SECONDS = 5, 1  # at the end of a run, and before a replacement
_POLL_SECONDS, _PROBE_SECONDS = 0.001, 3
_LEAST_CPUS = 0.001  # which only a node with CPUs has
_LOSSES = RayActorError, ActorUnschedulableError, ObjectLostError, NodeDiedError, OutOfMemoryError


class Host:
    """The one Ray actor class. It holds a worker of any role."""

    def locate(self) -> WorkerProcess:
        context = ray.get_runtime_context()
        return capture_output(context.get_node_id(), context.get_temp_dir())

    def build(self, folder: str, variables: dict[str, str], build: Callable[[], Any]) -> Process:
        os.environ.update(variables)
        with suppress(OSError):  # A cluster's other nodes may not have the runner's folder.
            os.chdir(folder)
        exit_if_stuck()
        collect_garbage_seldom()
        self._worker = build()
        context = ray.get_runtime_context()
        return Process.current(ray.util.get_node_ip_address(), context.get_temp_dir(), context.get_node_id())

    def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return getattr(self._worker, method)(*args, **kwargs)
        except RuntimeError as error:
            if failure := gpu_failure(error):
                raise failure from None
            raise


class _RayWorker:
    def __init__(self, name: str, handle: Any, variables: dict[str, str], build: Callable[[], Any]) -> None:
        self.name, self.handle = name, handle
        self.reserved, self.node, self.cluster_cpus = False, ANY_NODE, 0  # as it was asked for
        self._location, self._watched = handle.locate.remote(), WatchedWorker(name)
        self.ready: Future[Process] = handle.build.remote(os.getcwd(), variables, build)

    def watched(self) -> WatchedWorker:
        if self._watched.address is None:
            with suppress(RayError):
                self._watched.address = ray.get(self._location, timeout=0)
        return self._watched

    def call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.handle.call.remote(method.__name__, *args, **kwargs)

    def call_for_two(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        first, second = self.call_for_many(2, method, *args, **kwargs)
        return first, second

    def call_for_many(self, count: int, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.handle.call.options(num_returns=count).remote(method.__name__, *args, **kwargs)


class _Upcoming:
    def __init__(self, future: Any) -> None:
        self._future = future

    def poll(self) -> Any:
        """A failure is left for the call that waits for the value."""
        with suppress(RayError):
            return ray.get(self._future) if ray.wait([self._future], timeout=_POLL_SECONDS)[0] else None


def _staying_nodes() -> list[dict[str, Any]]:
    draining = state.get_draining_nodes()
    return [node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in draining]


class RayRuntime:
    """This process owns the actors, so they end with it. Ray never retries: it would reorder stateful calls."""

    def __init__(self) -> None:
        self._host: Any = ray.remote(Host)
        self._workers: list[_RayWorker] = []
        self._most_cpus = 0
        self._variables: dict[str, str] = {}
        self._node_id, self._probe = ray.get_runtime_context().get_node_id(), ray.remote(probe)
        self._monitor = Monitor(lambda: [worker.watched() for worker in list(self._workers)], self._ask)

    def prepare(self, longest_wait: float, variables: dict[str, str]) -> None:
        self._monitor.allow_waits_of(longest_wait)
        self._variables = variables

    def close(self, seconds: float) -> None:
        try:
            self.stop(seconds=seconds)
        finally:
            self._monitor.close()

    def _ask(self, questions: list[ProbeRequest]) -> list[ProbeResult | None]:
        by_node: dict[str, list[ProbeRequest]] = {}
        for question in questions:
            by_node.setdefault(question.address.node_id, []).append(question)
        here = by_node.pop(self._node_id, [])
        answers = dict(zip(here, probe(here), strict=True))
        asked = {}
        for node, own in by_node.items():
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            options = {"num_cpus": 0, "max_retries": 0, "scheduling_strategy": there, "enable_task_events": False}
            asked[self._probe.options(**options).remote(own)] = own
        for future in ray.wait(list(asked), num_returns=len(asked), timeout=_PROBE_SECONDS)[0] if asked else ():
            with suppress(RayError):  # Ray itself reports a node that is lost.
                answers.update(zip(asked[future], ray.get(future), strict=True))
        return [answers.get(question) for question in questions]

    def cpus(self) -> int:
        cpus = int(sum(node["Resources"].get("CPU", 0) for node in _staying_nodes()))
        self._most_cpus = max(self._most_cpus, cpus)
        return cpus

    def nodes(self) -> list[Node]:
        free = available_resources_per_node()
        cpus = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in _staying_nodes()}
        self._most_cpus = max(self._most_cpus, int(sum(cpus.values())))
        return [Node(name, count, free.get(name, {}).get("CPU", 0)) for name, count in cpus.items() if count]

    def leaving_nodes(self) -> set[str]:
        return set(state.get_draining_nodes()) - {self._node_id}

    def gpus(self) -> int:
        """How many its nodes declare."""
        return int(sum(node["Resources"].get("GPU", 0) for node in _staying_nodes()))

    def why_no_gpu(self) -> str:
        """A node may declare GPUs that torch can't use. It asks one such node, and gives "" if torch can."""
        for node in _staying_nodes():
            if node["Resources"].get("GPU"):
                there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
                task: Any = ray.remote(max_calls=1)(why_no_gpu)
                why = self.get(task.options(num_cpus=0, scheduling_strategy=there).remote())
                return why and f"on the node {node['NodeManagerHostname']}, {why}"
        return ""

    def memories(self) -> list[int]:
        """The bytes that each node has for workers."""
        return [int(node["Resources"].get("memory", 0)) for node in _staying_nodes()]

    def request(self, bundles: list[dict[str, float]]) -> None:
        """Asks any autoscaler for a cluster that has room for these. It replaces the request before."""
        from ray.autoscaler.sdk import request_resources

        request_resources(bundles=bundles)

    def start(
        self,
        name: str,
        build: Callable[[], Any],
        *,
        cpus: float,
        gpus: float = 0,
        memory: int = 0,
        node: str = ANY_NODE,
    ) -> _RayWorker:
        cluster_cpus, named = self.cpus(), node not in (ANY_NODE, EACH_NODE)
        if not (cpus or gpus or memory):  # Beside this process, it is never lost with another node.
            node = ray.get_runtime_context().get_node_id()
        elif cpus and not named and (cluster_cpus < self._most_cpus or not cluster_cpus):
            cpus, node = (0, ANY_NODE) if gpus else self._least_crowded()
        strategy: Any = {ANY_NODE: "DEFAULT", EACH_NODE: "SPREAD"}.get(node)
        handle = self._host.options(
            num_cpus=cpus,
            num_gpus=gpus,
            memory=memory or None,
            # Under a soft affinity, Ray would put an actor that reserves nothing on a node at random.
            scheduling_strategy=strategy or NodeAffinitySchedulingStrategy(node, soft=False),
            max_restarts=0,
            max_task_retries=0,
            enable_task_events=False,
        ).remote()
        hidden_gpus = {} if gpus else {"CUDA_VISIBLE_DEVICES": ""}  # Ray itself would leave them all in view.
        self._workers.append(worker := _RayWorker(name, handle, self._variables | hidden_gpus, build))
        worker.reserved, worker.node, worker.cluster_cpus = cpus > _LEAST_CPUS, node, cluster_cpus
        return worker

    def _least_crowded(self) -> tuple[float, str]:
        """For a worker that reserves nothing, which Ray would put on any node, even one with no CPUs."""
        unreserved = Counter(worker.node for worker in self._workers if not worker.reserved)
        best = max(self.nodes(), key=lambda node: (node.free_cpus - unreserved[node.id]) / node.cpus, default=None)
        return (0, best.id) if best else (_LEAST_CPUS, ANY_NODE)

    def is_stranded(self, worker: Worker[Any]) -> bool:
        assert isinstance(worker, _RayWorker)
        return self.cpus() < worker.cluster_cpus

    def wait(self, futures: Sequence[Any], count: int, timeout: float | None) -> list[Any]:
        return ray.wait(list(futures), num_returns=count, timeout=timeout, fetch_local=False)[0]

    def upcoming(self, future: Any) -> _Upcoming:
        return _Upcoming(future)

    def get(self, future: Any) -> Any:
        try:
            return ray.get(future)
        except RayError as error:
            raise self._explain(error) from None

    def _explain(self, error: BaseException) -> RunError:
        cause = error
        while isinstance(cause, RayTaskError):  # A failed argument fails each call that waited for it.
            cause = cause.cause
        if isinstance(cause, RetryableError):
            return (EnvFault if isinstance(cause, EnvFault) else WorkerLost)(str(cause), cause.culprit)
        if isinstance(cause, RunError):
            return RunError(str(cause))
        if isinstance(cause, LocalRayletDiedError | RpcError):
            return ClusterLost(f"this machine has lost its Ray cluster; resume once that is back ({cause})")
        if isinstance(cause, _LOSSES):
            lost = next((w for w in self._workers if w.handle._actor_id.hex() in str(cause)), None)
            name = lost.name if lost else "a worker"
            if lost and (verdict := lost.watched().verdict):
                return WorkerLost(f"the process of {name} was ended, because {verdict}", name)
            return WorkerLost(
                f"the process of {name} was lost: it crashed, hung, was killed, ran out of memory, or lost its node",
                name,
            )
        return RunError(f"a worker failed\n{error}")

    def stop(self, workers: Sequence[Worker[Any]] | None = None, seconds: float = _STOP_SECONDS) -> None:
        ending = [worker for worker in self._workers if workers is None or worker in workers]
        if seconds and ending:
            self.wait([worker.handle.call.remote("close") for worker in ending], len(ending), seconds)
        for worker in ending:
            ray.kill(worker.handle)
            self._workers.remove(worker)
        self._monitor.dismiss([worker.watched() for worker in ending])


@contextmanager
def connected(
    address: str, loopback: bool, token: str | None = None, shipped: Path | None = None
) -> Iterator[RayRuntime]:
    """Joins the cluster at `address`, and leaves this process's settings as it found them."""
    with ExitStack() as exits:
        if token:
            exits.callback(_set_auth, {name: os.environ.get(name) for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN")})
            _set_auth({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token})
        if loopback:  # Otherwise Ray swaps a loopback address for the one that routes to the internet.
            _switch_off(exits, ray_constants, "ENABLE_RAY_CLUSTER")
        # Under `uv run`, Ray would upload the working folder and build a new environment for each worker.
        _switch_off(exits, ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV")
        # Ray prints a worker's death, which we report ourselves, even with `log_to_driver` off.
        _switch_off(exits, ray._private.worker, "_worker_logs_enabled")
        on_terminate = signal.getsignal(signal.SIGTERM)
        exits.callback(ray.shutdown)
        try:
            code = {"working_dir": str(shipped)} if shipped else None
            ray.init(address=address, runtime_env=code, logging_level=logging.CRITICAL, log_to_driver=False)
        except AuthenticationError as error:  # Ray's own message covers a cluster that has no token too.
            raise JobError(
                f"can't join the Ray cluster at {address}. If it has a token, set RAY_AUTH_TOKEN to it. {error}"
            ) from None
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise NoCluster(
                f"can't join the Ray cluster at {address}: {error.__cause__ or error}\n"
                "Run this on one of the cluster's nodes, with the same versions of Ray and Python."
            ) from None
        finally:
            if on_terminate is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_terminate)
        yield exits.enter_context(joined())


def _switch_off(exits: ExitStack, module: object, name: str) -> None:
    exits.callback(setattr, module, name, getattr(module, name, True))
    setattr(module, name, False)


def _set_auth(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    Config.initialize("")  # which reads the mode again
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def joined() -> Iterator[RayRuntime]:
    """Uses the cluster that this process is connected to."""
    if ray.util.client.ray.is_connected():
        raise JobError(
            "this process has joined Ray by a ray:// address, and a run's driver must be on one of the cluster's "
            "nodes. Train there, submit the job to `trouper serve` there, or call ray.shutdown() to train here"
        )
    runtime, politely = RayRuntime(), False
    try:
        yield runtime
        politely = True
    finally:
        runtime.close(_CLOSE_SECONDS if politely else 0)
