"""Carrying out each scheduling pass, and taking back the jobs whose leases have run out. Every server runs one."""

import logging
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice

from trouper.service.jobs.attempt import Attempt
from trouper.service.jobs.errors import Fenced, NoRoom, NoSuchJob, Outage
from trouper.service.jobs.pool import Pool
from trouper.service.jobs.record import Record
from trouper.service.jobs.server_context import ServerContext
from trouper.service.jobs.store import Rule, Running, Store
from trouper.service.scheduling.autoscaling import wanted_bundles
from trouper.service.scheduling.planner import Schedule, Situation, plan
from trouper.service.scheduling.stock import Stock
from trouper.telemetry.prometheus import RunningJobs

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.5
_MOST_REASONS = 20  # that one pass rewrites


def read_situation(store: Store, stock: Stock, running: Running) -> Situation:
    queued = store.queue()
    owners = sorted({job.owner for job in (*running.jobs, *queued)})
    return Situation(store.now(), stock, running.jobs, queued, store.users.quotas(owners), store.usage(owners))


def carry_out(store: Store, found: Schedule, running: Running, server: str, lease_seconds: float) -> list[Record]:
    """Stores a pass's starts and changes, and gives their jobs.

    It raises `Fenced`, and changes nothing, if another server or a user came first.
    """
    rules: dict[str, Rule] = dict(found.changes)
    for job_id, grant in found.starts.items():
        rules[job_id] = partial(Record.claimed, server=server, seconds=lease_seconds, grant=grant)
    return store.allocate(running, rules) if rules else []


class Explainer:
    """Stores why jobs wait. It says each thing once, or servers with pools of their own would overwrite each other."""

    def __init__(self, store: Store) -> None:
        self._store, self._said = store, dict[str, tuple[float, str]]()

    def explain(self, situation: Situation, reasons: Mapping[str, str]) -> None:
        queued = {job.id: job.queued for job in situation.queued}
        self._said = {job_id: said for job_id, said in self._said.items() if job_id in queued}
        new = ((job_id, why) for job_id, why in reasons.items() if self._said.get(job_id) != (queued[job_id], why))
        for job_id, reason in islice(new, _MOST_REASONS):
            with suppress(NoSuchJob):
                self._store.change(job_id, partial(_waiting, reason))
            self._said[job_id] = queued[job_id], reason


def _waiting(reason: str, job: Record, now: float) -> Record:
    return job.waiting(reason)


class Scheduler:
    def __init__(
        self,
        context: ServerContext,
        pool: Pool,
        exported: RunningJobs,
        dead: Collection[str],
        on_health: Callable[[bool], None],
    ) -> None:
        """`dead` names the servers whose leases need not be waited for."""
        self._context, self._pool, self._exported = context, pool, exported
        self._dead, self._on_health = dead, on_health
        self._attempts, self._explainer = list[Attempt](), Explainer(context.store)
        self.wake, self._leaving = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="scheduler", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Has each runner save, and puts its job back in the queue."""
        self._leaving.set()
        self.wake.set()
        self._thread.join()
        for attempt in self._attempts:
            attempt.leaving = True
        for attempt in self._attempts:
            attempt.join()

    def _run(self) -> None:
        trouble: Exception | None = None
        while not self._leaving.is_set():
            self.wake.clear()
            self._attempts = [attempt for attempt in self._attempts if attempt.is_alive()]
            try:
                running = self._take_back()
                self._context.store.require_writable()
                self._schedule(running)
                if trouble:
                    log.info("the store is back")
                trouble = None
            except Fenced:
                self.wake.set()
            except Exception as error:  # A scheduler that ended would leave a server that takes jobs and runs none.
                if str(error) != str(trouble):
                    log.warning(f"no job can start: {error}", exc_info=not isinstance(error, Outage))
                trouble = error
            self._on_health(trouble is None or isinstance(trouble, NoRoom))
            self.wake.wait(_PAUSE_SECONDS)

    def _take_back(self) -> Running:
        """Gives the jobs that are left running."""
        store, started = self._context.store, {attempt.job_id for attempt in self._attempts}

        def rule(job: Record, now: float) -> Record:
            if job.lease and job.lease.server == self._context.name and not job.lease.pid and job.id not in started:
                return job.stopped(now)  # The store took this server's claim, and its answer was lost.
            if job.lease and job.lease.server in self._dead:
                return job.lost(now, "its server died", self._context.limits.retries)
            if job.lease and job.lease.until <= now:
                why = "its lease ran out, because its runner, its server or the store stopped answering"
                return job.lost(now, why, self._context.limits.retries)
            return job

        now, running = store.now(), store.running()
        lapsed = [job.id for job in running.jobs if rule(job, now) is not job]
        for job_id in lapsed:
            with suppress(NoSuchJob):
                job = store.change(job_id, rule)
                log.info(f"job {job.id} is {job.state}: {job.reason}")
        return store.running() if lapsed else running

    def _schedule(self, running: Running) -> None:
        context, stock = self._context, self._pool.stock
        situation = read_situation(context.store, stock, running)
        if context.ray:
            self._pool.wanted = wanted_bundles(situation)
        before = {job.id: job for job in (*situation.running, *situation.queued)}
        found = plan(situation)
        for job in carry_out(context.store, found, running, context.name, context.limits.lease_seconds):
            if job.notes != before[job.id].notes:
                log.info(f"job {job.id} is {job.state}: {job.last_note}")
            if job.lease and job.attempts > before[job.id].attempts:
                self._attempts.append(attempt := Attempt(context, job, stock, self._exported, self.wake))
                attempt.start()
        self._explainer.explain(situation, found.reasons)
