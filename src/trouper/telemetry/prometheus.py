"""Running jobs as Prometheus metrics."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from trouper.addresses import Address
from trouper.errors import JobError
from trouper.telemetry.observer import Observer, Progress, Row

MOST_POLICIES = 32
_LONGEST_LABEL = 100
_LOSSES = ("policy", "value", "bounds")
# Each with the metric of a row that it shows, and its help.
_OF_A_JOB = {
    "updates": ("updates", "Gradient steps so far."),
    "episodes": ("episodes", "Training episodes so far."),
    "episode_length": ("episode_length", "Mean length of the last 100 training episodes."),
    "eval_return": ("eval_return", "Mean return at the latest evaluation."),
    "exploitability": ("exploitability", "Exploitability at the latest evaluation."),
    "policy_lag_rounds": ("policy_lag", "How old the acting weights were, on average."),
    "replay_size": ("replay_size", "Steps that can be sampled."),
    "replay_inserts_per_second": ("replay_inserts_per_second", "Steps that enter the replay."),
    "replay_samples_per_second": ("replay_samples_per_second", "Samples that the learner takes."),
    "replay_samples_per_insert": ("samples_per_insert", "The achieved replay ratio."),
    "league_snapshots": ("league/snapshots", "Size of the league's pool."),
    "league_win_ratio": ("league/win_rate", "The main player's mean win rate against the pool."),
    "league_worst_win_ratio": ("league/worst_win_rate", "The main player's least win rate against the pool."),
}
_OF_A_POLICY = {
    "entropy": ("entropy", "Entropy of the policy."),
    "kl": ("kl", "KL divergence of an update."),
    "explained_variance": ("explained_variance", "Share of the returns' variance that the critic explains."),
    "grad_norm": ("grad_norm", "Norm of the gradient before clipping."),
    "learning_rate": ("lr", "Adam's rate."),
    "q_value": ("q_value", "Mean value of the sampled steps."),
}

_Sample = tuple[str, str, dict[str, str], float]  # name, help, labels, value


class JobReading(Observer):
    """The latest of what one run has reported. A scrape reads it from another thread, so nothing changes in place."""

    def __init__(self, name: str, env: str, algorithm: str) -> None:
        self._labels = {"name": name, "env": env, "algorithm": algorithm}
        self._row: Row = {}
        self._progress: Progress | None = None
        self._saved_at = time.monotonic()
        self.restarts = 0

    def restarted(self, count: int) -> None:
        self.restarts = count

    def row(self, row: Row) -> None:
        self._row = self._row | {k: v for k, v in row.items() if not k.startswith(("info/", "final_info/"))}

    def progress(self, progress: Progress) -> None:
        self._progress = progress

    def saved(self) -> None:
        self._saved_at = time.monotonic()

    def samples(self) -> Iterator[_Sample]:
        yield "job_info", "What a running job is.", self._labels, 1
        age = time.monotonic() - self._saved_at
        yield "checkpoint_age_seconds", "Time since the last checkpoint, or since the runner started.", {}, age
        if progress := self._progress:
            yield from _of_progress(progress)
        yield from _of_row(self._row)


def _of_progress(progress: Progress) -> Iterator[_Sample]:
    yield "env_steps", "Env steps so far. It falls when a run goes back to a checkpoint.", {}, progress.env_steps
    yield "target_env_steps", "The job's steps.", {}, progress.total_steps
    yield "steps_per_second", "Env steps a second, over the last few seconds.", {}, progress.steps_per_second
    if progress.episode_return is not None:
        yield "episode_return", "Mean return of the last 100 training episodes.", {}, progress.episode_return
    for role, share in progress.busy.items():
        yield "wait_ratio", "Share of the time that a role's busiest worker waits.", {"role": role}, 1 - share
    for player, rating in progress.ratings.items():
        yield "league_rating", "Elo rating, relative to the main player.", {"player": player}, rating


def _of_row(row: Row) -> Iterator[_Sample]:
    for name, (key, meaning) in _OF_A_JOB.items():
        if row.get(key) is not None:
            yield name, meaning, {}, row[key]
    prefixes = (key.removesuffix("value_loss") for key in row if key.rpartition("/")[2] == "value_loss")
    for prefix in islice(prefixes, MOST_POLICIES):
        policy = {"policy": prefix.removesuffix("/") or "main"}
        for kind in _LOSSES:
            if (value := row.get(f"{prefix}{kind}_loss")) is not None:
                yield "loss", "Mean loss of the latest updates.", {**policy, "kind": kind}, value
        for name, (key, meaning) in _OF_A_POLICY.items():
            if (value := row.get(prefix + key)) is not None:
                yield name, meaning, policy, value


class RunningJobs(Collector):
    """A job has series only while it is shown here."""

    def __init__(self) -> None:
        self._readings: dict[JobReading, str] = {}

    @contextmanager
    def showing(self, job_id: str, reading: JobReading) -> Iterator[JobReading]:
        self._readings[reading] = job_id
        try:
            yield reading
        finally:
            del self._readings[reading]

    def collect(self) -> Iterator[Metric]:
        families: dict[str, GaugeMetricFamily] = {}
        restarts = CounterMetricFamily("trouper_restarts", "Resumes and recoveries.", labels=["job_id"])
        # A runner that is being ended may overlap its successor, which comes later.
        for job_id, reading in {job_id: reading for reading, job_id in self._readings.copy().items()}.items():
            restarts.add_metric([_label(job_id)], reading.restarts)
            for name, meaning, labels, value in reading.samples():
                if name not in families:
                    families[name] = GaugeMetricFamily(f"trouper_{name}", meaning, labels=["job_id", *labels])
                families[name].add_metric([_label(text) for text in (job_id, *labels.values())], value)
        yield from (*families.values(), restarts)


def _label(text: str) -> str:
    return text[:_LONGEST_LABEL].encode(errors="replace").decode()


@contextmanager
def serving(address: str, *collectors: Collector) -> Iterator[Address]:
    """Gives where it listens, which differs for port 0."""
    wanted, registry = Address.parse(address, "--metrics"), CollectorRegistry()
    for collector in collectors:
        registry.register(collector)
    try:
        server, _ = start_http_server(wanted.port, wanted.host, registry)
    except OSError as error:
        raise JobError(f"can't serve metrics at {wanted}: {error.strerror}; give --metrics another address") from None
    try:
        yield Address(wanted.host, server.server_port)
    finally:
        server.shutdown()
        server.server_close()
