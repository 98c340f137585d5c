"""The real planner and the real rules of a job, with the jobs in a dict and no runners."""

from collections import defaultdict

from trouper.service.jobs.grants import Demand
from trouper.service.jobs.record import Record, State
from trouper.service.jobs.usage import Usage
from trouper.service.scheduling.planner import Situation, plan
from trouper.service.scheduling.stock import Stock
from trouper.service.users.user import Quota


class Cluster(dict):
    """Each method that changes something ends with a scheduling pass."""

    def __init__(self, cpus, gpus=0, memory=2**40, **quotas):
        self.stock, self.now = Stock("the cluster", cpus, gpus, memory), 0.0
        self.quotas = defaultdict(Quota, {name: Quota(**limits) for name, limits in quotas.items()})
        self.usage = defaultdict(Usage)

    def submit(self, cpus, least=None, owner="ada", priority=0, inexact="", **demand):
        demand = Demand(**{"cpus": cpus, "spare_cpus": cpus - (least or cpus)} | demand)
        fields = {"owner": owner, "priority": priority, "inexact": inexact, "demand": demand, "queued": self.now}
        job = Record(id=f"j{len(self)}", number=len(self), **fields)
        self[job.id] = job
        self.schedule()
        return job.id

    def situation(self):
        running, queued = ([job for job in self.values() if job.state == own] for own in (State.RUNNING, State.QUEUED))
        queued.sort(key=lambda job: -job.priority)
        quotas = {job.owner: self.quotas[job.owner] for job in self.values()}
        return Situation(self.now, self.stock, running, queued, quotas, self.usage)

    def schedule(self):
        found = plan(self.situation())
        for job_id, rule in found.changes.items():
            self.change(job_id, rule)
        for job_id, grant in found.starts.items():
            self.change(job_id, lambda job, now, grant=grant: job.claimed(now, "server", 1e12, grant))
        for job_id, reason in found.reasons.items():
            self[job_id] = self[job_id].waiting(reason)
        return found

    def change(self, job_id, rule):
        old, self[job_id] = self[job_id], rule(self[job_id], self.now)
        self.usage[old.owner] = self.usage[old.owner].after(old, self[job_id], self.now)

    def wait(self, seconds=0):
        """Meanwhile, the jobs that were asked to stop or to shrink do so."""
        self.now += seconds
        for job in list(self.values()):
            if job.lease:
                self.change(job.id, Record.stopped if job.stopping_as else lambda job, now: job.measured(now, None))
        return self.schedule()

    def finish(self, *ids):
        for job_id in ids:
            self.change(job_id, lambda job, now: job.finished(now, State.SUCCEEDED))
        self.schedule()

    def cpus(self, *ids):
        """Of these jobs, or of all. One that is being suspended has none."""
        jobs = [self[job_id] for job_id in ids or self]
        return [job.lease.grant.cpus if job.lease and not job.stopping_as else 0 for job in jobs]

    def by_owner(self):
        totals = defaultdict(int)
        for job, cpus in zip(self.values(), self.cpus(), strict=True):
            totals[job.owner] += cpus
        return totals
