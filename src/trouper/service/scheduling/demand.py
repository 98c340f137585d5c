"""What a job asks of a pool."""

from trouper.machine import usable_cpus
from trouper.service.jobs.grants import Demand
from trouper.spec.job import Job


def demand_of(job: Job) -> Demand:
    """Before its memory is known. A job that is not resolved yet may want a whole GPU."""
    resources, groups = job.resources, job.rollout.groups
    shards, threads = (
        sum(group.count for group in groups),
        usable_cpus() if resources.threads == "auto" else resources.threads,
    )
    actors = shards if resources.actors == "auto" else min(resources.actors, shards)
    gpu_shards = sum(group.count for group in groups if group.device == "cuda")
    # An actor or an inference server with a GPU takes the rest of the learner's.
    has_tensors = any((group.env or job.env).may_give_tensors for group in groups)
    has_others = resources.actors != 0 and (gpu_shards or has_tensors or job.rollout.inference == "central")
    return Demand(
        cpus=actors + resources.learners * threads + (job.rollout.inference == "central" and resources.actors != 0),
        spare_cpus=max(0, actors - gpu_shards - 1) * resources.move_shards,
        gpus=resources.learners * (resources.device != "cpu") + gpu_shards,
        least_gpus=resources.learners if resources.device == "cuda" else int(gpu_shards > 0),
        gpu_share=1 if resources.gpu_share == "auto" or has_others or resources.learners > 1 else resources.gpu_share,
        replay_shards=job.replay.shards if job.replay else 1,
    )
