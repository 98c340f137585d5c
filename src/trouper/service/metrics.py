"""The server's own Prometheus metrics."""

from collections.abc import Callable, Iterator

from prometheus_client import Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from trouper.service.jobs.errors import Outage
from trouper.service.jobs.pool import Pool
from trouper.service.jobs.record import State
from trouper.service.jobs.store import Store
from trouper.service.users.standing import Standing, standings

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
_OF_USERS: dict[str, tuple[str, Callable[[Standing], float]]] = {
    "user_cpus": ("CPUs of a user's running jobs.", lambda own: own.granted.cpus),
    "user_gpus": ("GPUs of a user's running jobs.", lambda own: own.granted.gpus),
    "user_queued_jobs": ("A user's jobs that wait to start.", lambda own: own.queued),
    "user_storage_bytes": ("What a user's jobs store.", lambda own: own.usage.stored_bytes),
    "longest_wait_seconds": ("Of a user's jobs that wait now.", lambda own: own.longest_wait_seconds),
    "starts_total": ("Times that a user's jobs have started or resumed.", lambda own: own.usage.starts),
    "waited_seconds_total": ("In the queue, before those starts.", lambda own: own.usage.waited_seconds),
}


class ServerMetrics(Collector):
    def __init__(self, store: Store, pool: Pool) -> None:
        self._store, self._pool = store, pool
        meaning = "How long calls took. A stream counts until it ends."
        self._calls = Histogram(
            "trouper_rpc_duration_seconds", meaning, ["method", "code"], buckets=_BUCKETS, registry=None
        )

    def observe(self, method: str, code: str, seconds: float) -> None:
        self._calls.labels(method, code).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        for family in self._calls.collect():
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            yield family
        stock = self._pool.stock
        yield GaugeMetricFamily("trouper_pool_nodes", "Nodes that offer CPUs.", stock.nodes)
        yield GaugeMetricFamily("trouper_pool_cpus", "CPUs that jobs share.", stock.cpus)
        yield GaugeMetricFamily("trouper_pool_gpus", "GPUs that jobs share.", stock.gpus)
        try:
            counts, running = self._store.counts(), self._store.running().jobs
            users = standings(self._store, running)
        except Outage:
            counts, running, users = {}, [], []
        granted = [job.lease.grant for job in running if job.lease and job.lease.grant.pool == stock.name]
        is_up = bool(counts) and self._is_writable()
        yield GaugeMetricFamily("trouper_store_up", "Whether the job store can take a new job.", is_up)
        if counts:
            yield GaugeMetricFamily("trouper_granted_cpus", "CPUs of running jobs.", sum(g.cpus for g in granted))
            yield GaugeMetricFamily("trouper_queue_depth", "Jobs that wait to start.", counts[State.QUEUED])
            jobs = GaugeMetricFamily("trouper_jobs", "Jobs in the store, which replicas share.", labels=["state"])
            for state, count in counts.items():
                jobs.add_metric([state], count)
            yield jobs
            yield from _of_users(users)

    def _is_writable(self) -> bool:
        try:
            self._store.require_writable()
        except Outage:
            return False
        return True


def _of_users(users: list[Standing]) -> Iterator[Metric]:
    for name, (meaning, value) in _OF_USERS.items():
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"trouper_{name}", meaning, labels=["user"])
        for own in users:
            family.add_metric([own.user.name], value(own))
        yield family
    meaning = "Times that a user's jobs have given way."
    preemptions = CounterMetricFamily("trouper_preemptions_total", meaning, labels=["user", "kind"])
    for own in users:
        preemptions.add_metric([own.user.name, "shrink"], own.usage.shrinks)
        preemptions.add_metric([own.user.name, "suspend"], own.usage.suspensions)
    yield preemptions
