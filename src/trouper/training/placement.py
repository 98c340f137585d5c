"""Which process hosts each shard, and what each asks Ray for. None of it changes the result."""

import logging
import math
from dataclasses import dataclass, field, replace
from itertools import accumulate

from trouper.envs.forms import Form
from trouper.errors import JobError
from trouper.experience import share_out
from trouper.training.hardware import Capacity
from trouper.training.plan import Plan
from trouper.training.spreading import Seat, merges

log = logging.getLogger(__name__)

_BESIDE_A_LEARNER = 0.49  # of a GPU. The learner has over half, so that Ray never gives two of them the same one.
_SHORT_STEPS, _SHORT_VECTOR_STEPS = 100_000, 1_000_000  # which are some ten seconds of stepping


@dataclass(frozen=True)
class Placement:
    hosts: tuple[int, ...]  # of each shard, among the actors and then the learners
    actor_gpus: tuple[float, ...]  # An actor with none can see none.
    learner_gpus: float
    server_gpus: float = 0.0  # for central inference
    most_actors: int = field(default=0, compare=False)  # that it may grow to. With 0, no shard moves.
    is_on_ray: bool = field(default=True, compare=False)
    is_on_a_cluster: bool = field(default=False, compare=False)  # whose nodes may leave

    @property
    def actors(self) -> int:
        return len(self.actor_gpus)


def place(plan: Plan, capacity: Capacity) -> Placement:
    resources, sources = plan.job.resources, plan.sources.by_shard
    gpu_learners = resources.learners * (resources.device == "cuda")
    _require_gpus(plan, gpu_learners, capacity)
    residents = _residents(plan, spare_gpu=capacity.gpus > gpu_learners)
    others = [shard for shard in range(plan.shards) if shard not in residents]
    on_gpu, on_cpu = ([shard for shard in others if sources[shard].on_gpu == kind] for kind in (True, False))
    if resources.actors == "auto":
        least = sum(sources[shard].own_process for shard in on_cpu)
        gpu_actors, cpu_actors = len(on_gpu), min(len(on_cpu), max(1, min(capacity.cpus, capacity.most_actors), least))
    else:
        actors = min(len(others), max(1, resources.actors))
        gpu_actors = min(len(on_gpu), max(1, actors - bool(on_cpu)))
        cpu_actors = actors - gpu_actors
        if resources.actors > max(1, actors):
            log.warning(
                f"using {actors} of {resources.actors} actors, because a shard can't be split"
                f"{' and some live in the learner' * bool(residents)}; "
                "raise rollout.shards to use more (which changes the result)"
            )
        if cpu_actors > max(1, capacity.cpus):
            log.warning(f"{actors} actors will share {capacity.cpus} CPUs; resources.actors=auto gives the same result")
    hosts = {shard: gpu_actors + cpu_actors + rank for shard, rank in residents.items()}
    pools = range(gpu_actors), range(gpu_actors, gpu_actors + cpu_actors)
    for shards, pool in ((on_gpu, pools[0]), (on_cpu, pools[1] or pools[0])):
        hosts |= _spread(plan, shards, pool)
    crowded = [hosts[shard] if resources.actors != 0 else 0 for shard in hosts if sources[shard].own_process]
    if len(set(crowded)) < len(crowded):
        log.warning("several shards will share a process, which Isaac Lab can't; resources.actors=auto parts them")
    gpu_servers = int(bool(plan.inference) and resources.device == "cuda")  # It has an actor's share.
    actor_share, learner_share = (
        (0.0, 0.0) if resources.actors == 0 else _shares(plan, gpu_actors + gpu_servers, gpu_learners, capacity.gpus)
    )
    ordered = tuple(hosts[shard] for shard in range(plan.shards))
    may_grow, is_on_ray = resources.actors == "auto" and capacity.cluster, resources.actors != 0
    most = min(len(others), capacity.most_actors) if may_grow else gpu_actors + cpu_actors
    gpus = (actor_share,) * gpu_actors + (0.0,) * cpu_actors
    most_actors = most if (capacity.cluster or capacity.is_shared) and is_on_ray and resources.move_shards else 0
    return Placement(ordered, gpus, learner_share, actor_share * gpu_servers, most_actors, is_on_ray, capacity.cluster)


def can_move(plan: Plan, shards: tuple[int, ...]) -> bool:
    """A move builds new copies while the old ones live, and no two may have the same `env_index`."""
    sources = (plan.sources.by_shard[shard] for shard in shards)
    return not any(source.own_process or source.builder.takes_index for source in sources)


def least_actors(plan: Plan, placement: Placement) -> int:
    return with_fewer_actors(plan, placement, 0).actors


def with_fewer_actors(plan: Plan, placement: Placement, count: int) -> Placement:
    """Gives the placement with at most this many actors, or else with as few as its shards allow."""
    if count >= placement.actors or not placement.most_actors:
        return placement
    seats = []
    for actor, gpus in enumerate(placement.actor_gpus):
        shards = tuple(shard for shard, host in enumerate(placement.hosts) if host == actor)
        seats.append(Seat("", True, shards if not gpus and can_move(plan, shards) else (), actor))
    hosts = list((dict(enumerate(placement.hosts)) | merges(seats, placement.actors - count)).values())
    ended = set(placement.hosts) - set(hosts)
    return replace(
        placement,
        hosts=tuple(host - sum(other < host for other in ended) for host in hosts),
        actor_gpus=tuple(gpus for actor, gpus in enumerate(placement.actor_gpus) if actor not in ended),
    )


def is_too_short_for_ray(plan: Plan) -> bool:
    """Whether its envs will take less time than starting Ray does, and need no process of their own for safety."""
    job, sources = plan.job, plan.sources.distinct
    is_light = not (plan.policy_mapping or any(leaf.kind == "pixels" for leaf in plan.spaces.leaves))
    are_plain = all(own.builder.is_stock and not (own.tensors or own.isolated) for own in sources)
    most_steps = min(_SHORT_VECTOR_STEPS if own.form is Form.VECTOR else _SHORT_STEPS for own in sources)
    is_alone = job.resources.learners == 1 and job.resources.device == "cpu" and job.rollout.order == "fixed"
    return is_light and are_plain and is_alone and job.steps <= most_steps


def _require_gpus(plan: Plan, gpu_learners: int, capacity: Capacity) -> None:
    key = ("resources", "learners")
    if gpu_learners > capacity.gpus:
        raise JobError(
            f"{gpu_learners} learners need a GPU each, and {'the cluster' if capacity.cluster else 'this machine'} has "
            f"{capacity.gpus}; lower resources.learners, or set resources.device=cpu",
            key,
        )
    if gpu_learners > 1 and plan.job.resources.actors == 0:
        raise JobError("learners on several GPUs need a process each; set resources.actors=auto", key)


def _residents(plan: Plan, spare_gpu: bool) -> dict[int, int]:
    """The shards that live in a learner's process, with its rank."""
    job, inline = plan.job, plan.job.resources.actors == 0
    resources, sizes = job.resources, job.rollout.sizes
    by_default = inline or (resources.device == "cuda" and (not spare_gpu or job.replay is not None))
    if not (by_default if resources.colocate == "auto" else resources.colocate):
        return {}
    residents: dict[int, int] = {}
    # The envs of a shard must all be one learner's, in every round, and no replay shard may need them.
    if not (plan.replay_shards or plan.policy_mapping) and (
        resources.learners == 1 or (job.rollout.order == "fixed" and not inline)
    ):
        portions = share_out(sum(sizes), resources.learners, plan.learner.unit)
        for shard, (source, end) in enumerate(zip(plan.sources.by_shard, accumulate(sizes), strict=True)):
            rank = next(rank for rank, envs in enumerate(portions) if end - 1 in envs)
            taken = source.own_process and rank in residents.values()
            if (
                source.tensors
                and source.device.name == resources.device
                and end - sizes[shard] in portions[rank]
                and not taken
            ):
                residents[shard] = rank
    if resources.colocate is True and not residents and not inline:
        log.warning(
            "resources.colocate has no effect. It needs a tensor shard on the learner's device, whose envs are all one "
            "learner's, and for sac, td3 or dqn, replay.on_device: true"
        )
    return residents


def _spread(plan: Plan, shards: list[int], pool: range) -> dict[int, int]:
    """The largest first, each to the actor that has the fewest envs."""
    sizes, sources, hosts = plan.job.rollout.sizes, plan.sources.by_shard, {}
    loads = dict.fromkeys(pool, (0, 0))
    for shard in sorted(shards, key=lambda shard: (not sources[shard].own_process, -sizes[shard])):
        hosts[shard] = actor = min(pool, key=loads.__getitem__)
        loads[actor] = loads[actor][0] + sources[shard].own_process, loads[actor][1] + sizes[shard]
    return hosts


def _shares(plan: Plan, actors: int, learners: int, gpus: int) -> tuple[float, float]:
    """Of a GPU, for each actor and each learner that needs one. Actors share the spare GPUs, or else the learners'."""
    wanted, spare = plan.job.resources.gpus_per_actor, gpus - learners
    if not actors:
        share = plan.job.resources.gpu_share
        return 0.0, share if learners == 1 and share != "auto" else float(bool(learners))
    neighbours, room = math.ceil(actors / (spare or gpus)), 1.0 if spare else _BESIDE_A_LEARNER
    share = math.floor(1e4 * room / neighbours) / 1e4 if wanted == "auto" else wanted
    left = round(1 - neighbours * share, 4)
    if left < 0 or (not spare and left <= (0.5 if learners > 1 else 0)):
        raise JobError(
            f"{actors} actors with {share:g} GPUs each don't fit on {gpus} GPUs beside {learners} GPU learners; "
            "lower resources.gpus_per_actor, or set it to auto",
            ("resources", "gpus_per_actor"),
        )
    return share, float(bool(learners)) if spare else left
