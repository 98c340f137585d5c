"""The algorithm and the averaging of a league whose job leaves them out."""

from collections.abc import Sequence

from trouper.algorithms.configs.on_policy import MmdConfig
from trouper.errors import JobError
from trouper.spaces import Spaces
from trouper.spec.job import Job
from trouper.storage.checkpoints import SavedPolicy
from trouper.training.configuring import with_algorithm


def with_league_defaults(job: Job, spaces: Sequence[Spaces], start: SavedPolicy | None) -> Job:
    """The `spaces` are each agent's, and `start` has any weights that the run begins with."""
    if not job.league:
        return job
    league, is_default = job.league.fitted(), not job.names_its_algorithm
    if league.scheme == "self_play" and is_default and _mmd_fits(job, spaces, start):
        keys = {key: getattr(job.algorithm, key) for key in job.algorithm.model_fields_set}
        inherited = {"network": job.network} if start else {}
        job = with_algorithm(job, MmdConfig(name="mmd", **keys)).model_copy(update=inherited)
    has_critic = job.algorithm.head(spaces[0].action).has_critic
    can_average = has_critic and job.network.memory == "none" and not job.network.head
    if league.average and not can_average:
        raise JobError(
            "league.average needs a policy gradient algorithm, a feed-forward policy and a built-in action head; "
            "remove it",
            ("league", "average"),
        )
    if league.scheme == "self_play" and (is_default or isinstance(job.algorithm, MmdConfig)):
        league = league.defaulting(average=can_average)
    return job.model_copy(update={"league": league})


def mmd_can_train(job: Job, spaces: Sequence[Spaces]) -> bool:
    return all(own.action.kind == "discrete" for own in spaces) and not job.network.head


def _mmd_fits(job: Job, spaces: Sequence[Spaces], start: SavedPolicy | None) -> bool:
    if start and start.roles:
        heads = [role.head for role in start.roles.values() if not role.frozen_job]
    else:
        heads = [start.head] if start else []
    return (
        mmd_can_train(job, spaces)
        and job.algorithm.model_fields_set <= MmdConfig.model_fields.keys()
        and all(head and head.q_critic for head in heads)
    )
