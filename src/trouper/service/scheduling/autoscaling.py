"""How large a cluster would run every job that its owner's quota allows."""

import math
from collections import Counter, defaultdict

from trouper.service.jobs.record import State
from trouper.service.scheduling.allocations import Amount
from trouper.service.scheduling.planner import Situation

_MOST_CPUS = 10_000  # Each is a bundle of the request, and Ray's autoscaler slows down with their number.


def wanted_bundles(situation: Situation) -> list[tuple[dict[str, float], int]]:
    """Gives Ray's bundles of resources, each with how many. Each worker has one, since it can be on any node."""
    counts, by_owner = Counter[tuple[str, float]](), defaultdict[str, Amount](Amount)
    for job in (*situation.running, *situation.queued):
        if counts["CPU", 1] >= _MOST_CPUS:
            break
        if job.stopping_as not in (None, State.QUEUED) or situation.obstacle(job):
            continue
        quota, owned, demand = situation.quotas[job.owner], by_owner[job.owner], job.demand
        least, most = job.cpu_range
        cpus = most if quota.cpus is None else min(most, quota.cpus - owned.cpus)
        gpus = len(job.lease.grant.gpus) if job.lease else demand.gpus_in(situation.stock.gpus)
        if cpus < least or (quota.gpus is not None and owned.gpus + gpus * demand.gpu_share > quota.gpus):
            continue
        owned.cpus, owned.gpus = owned.cpus + cpus, owned.gpus + gpus * demand.gpu_share
        counts["CPU", 1] += cpus
        counts["GPU", demand.gpu_share] += gpus
        counts["memory", math.ceil(demand.memory / demand.replay_shards)] += demand.replay_shards
    return [({name: amount}, count) for (name, amount), count in sorted(counts.items()) if amount and count]
