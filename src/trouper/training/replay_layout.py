"""What a job's replay keeps of each step, besides the transition."""

from trouper.envs.faults import refusing_the_job
from trouper.experience import MEMORY, RETURN_TO_GO, TIMESTEP
from trouper.networks.model_config import ModelConfig
from trouper.replay.layout import Layout
from trouper.spaces import Stacks
from trouper.spec.job import Job


def can_share_frames(job: Job) -> bool:
    """Hindsight and sequences count an episode's steps by its rows, so each step must take one."""
    return bool(job.replay and job.replay.share_frames and not job.replay.hindsight and job.network.memory == "none")


def layout_of(job: Job, model: ModelConfig, stacks: Stacks) -> Layout:
    extras: dict[str, tuple[int, ...]] = {}
    if job.replay and job.network.memory != "none":
        is_offline = job.dataset and not job.dataset.online
        extras = {RETURN_TO_GO: (), TIMESTEP: ()} if is_offline else {MEMORY: (_memory_width(model),)}
    return Layout(model.spaces, stacks, extras, whole_episodes=bool(job.replay and job.replay.hindsight))


def _memory_width(model: ModelConfig) -> int:
    from trouper.networks.torch_policy import memory_width  # A recurrent policy needs torch anyway.

    with refusing_the_job(model.network.memory, "build and run", ("network", "memory")):
        return memory_width(model)
