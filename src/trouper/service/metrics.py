"""The server's own Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from trouper.service.jobs.errors import Outage
from trouper.service.jobs.pool import Pool
from trouper.service.jobs.record import State
from trouper.service.jobs.store import Store

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)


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
            counts, granted = self._store.counts(), stock.in_use(self._store.running().jobs)
        except Outage:
            counts, granted = {}, []
        is_up = bool(counts) and self._is_writable()
        yield GaugeMetricFamily("trouper_store_up", "Whether the job store can take a new job.", is_up)
        if counts:
            yield GaugeMetricFamily("trouper_granted_cpus", "CPUs of running jobs.", sum(g.cpus for g in granted))
            yield GaugeMetricFamily("trouper_queue_depth", "Jobs that wait to start.", counts[State.QUEUED])
            jobs = GaugeMetricFamily("trouper_jobs", "Jobs in the store, which replicas share.", labels=["state"])
            for state, count in counts.items():
                jobs.add_metric([state], count)
            yield jobs

    def _is_writable(self) -> bool:
        try:
            self._store.require_writable()
        except Outage:
            return False
        return True
