"""Starting queued jobs as there is room, and taking back those whose leases have run out. Every server runs one."""

import logging
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

from trouper.service.jobs.attempt import Attempt
from trouper.service.jobs.errors import Fenced, NoRoom, NoSuchJob, Outage
from trouper.service.jobs.pool import Pool
from trouper.service.jobs.record import ITS_TURN, Record
from trouper.service.jobs.server_context import ServerContext
from trouper.telemetry.prometheus import RunningJobs

log = logging.getLogger(__name__)

_PAUSE_SECONDS, _TRASH_SECONDS = 0.5, 30
_EXPLAINED = 20  # Of the jobs behind one that must wait, this many have their reasons kept up.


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
        self._context, self._pool, self._exported, self._dead, self._on_health = (
            context,
            pool,
            exported,
            dead,
            on_health,
        )
        self._attempts: list[Attempt] = []
        self.wake, self._leaving = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="scheduler", daemon=True)

    def start(self) -> None:
        self._thread.start()
        threading.Thread(target=self._empty_trash, name="trash", daemon=True).start()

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
                self._take_back()
                self._context.store.require_writable()
                self._start_jobs()
                if trouble:
                    log.info("the store is back")
                trouble = None
            except Exception as error:  # A scheduler that ended would leave a server that takes jobs and runs none.
                if str(error) != str(trouble):
                    log.warning(f"no job can start: {error}", exc_info=not isinstance(error, Outage))
                trouble = error
            self._on_health(trouble is None or isinstance(trouble, NoRoom))
            self.wake.wait(_PAUSE_SECONDS)

    def _take_back(self) -> None:
        started = {attempt.job_id for attempt in self._attempts}

        def rule(job: Record, now: float) -> Record:
            if job.lease and job.lease.server == self._context.name and not job.lease.pid and job.id not in started:
                return job.stopped(now)  # The store took this server's claim, and its answer was lost.
            if job.lease and job.lease.server in self._dead:
                return job.lost(now, "its server died", self._context.limits.retries)
            if job.lease and job.lease.until <= now:
                why = "its lease ran out, because its runner, its server or the store stopped answering"
                return job.lost(now, why, self._context.limits.retries)
            return job

        now = self._context.store.now()
        for job in self._context.store.running().jobs:
            if rule(job, now) is not job:
                with suppress(NoSuchJob):
                    job = self._context.store.change(job.id, rule)
                    log.info(f"job {job.id} is {job.state}: {job.reason}")

    def _start_jobs(self) -> None:
        """No job passes one that could start once others end, or a large job might never run."""
        context, store, stock = self._context, self._context.store, self._pool.stock
        running, now, behind = store.running(), store.now(), 0
        for job in store.queue():
            if behind > _EXPLAINED or self._leaving.is_set():
                return
            if lack := stock.lack(job.demand):
                self._explain(job, lack)
                behind += bool(stock.problem or behind)
            elif behind:
                self._explain(job, ITS_TURN)
                behind += 1
            elif job.not_before <= now:
                grant = stock.grant(job.demand, stock.in_use(running.jobs))
                if isinstance(grant, str):
                    self._explain(job, grant)
                    behind = 1
                    continue
                try:
                    job = store.claim(job.id, running, context.name, context.limits.lease_seconds, grant)
                except (Fenced, NoSuchJob):  # Another server, or a user, came first.
                    self.wake.set()
                    return
                log.info(f"job {job.id} is {job.state}: attempt {job.attempts}")
                self._attempts.append(attempt := Attempt(context, job, stock, self._exported, self.wake))
                attempt.start()
                running = store.running()

    def _explain(self, job: Record, reason: str) -> None:
        if job.reason != reason:
            with suppress(NoSuchJob):
                self._context.store.change(job.id, partial(_waiting, self._context.secrets.hidden(reason)))

    def _empty_trash(self) -> None:
        while not self._leaving.wait(_TRASH_SECONDS):
            with suppress(Outage):
                self._context.store.empty_trash(self._context.archive.remove_job)


def _waiting(reason: str, job: Record, now: float) -> Record:
    return job.waiting(reason)
