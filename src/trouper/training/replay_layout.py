"""What a job's replay keeps of each step, besides the transition."""

from trouper.envs.faults import refusing_the_job
from trouper.experience import MEMORY, RETURN_TO_GO, TIMESTEP, Owner
from trouper.networks.model_config import ModelConfig
from trouper.networks.team_layout import TRUNCATED, TeamLayout
from trouper.replay.layout import Layout
from trouper.rollout.agent_spec import Role
from trouper.rollout.setup import Setup
from trouper.spaces import Stacks
from trouper.spec.job import Job


def can_share_frames(job: Job) -> bool:
    """Hindsight and sequences count an episode's steps by its rows, so each step must take one."""
    return bool(job.replay and job.replay.share_frames and not job.replay.hindsight and job.network.memory == "none")


def layouts_of(job: Job, setup: Setup, stacks: Stacks) -> dict[Owner, Layout]:
    """Gives one for each policy or team that learns, or none if the job has no replay."""
    if not job.replay:
        return {}
    if setup.agent_spec:
        return {owner: _layout_for_agents(trained) for owner, trained in setup.agent_spec.trained.items()}
    extras: dict[str, tuple[int, ...]] = {}
    if job.network.memory != "none":
        is_offline = job.dataset and not job.dataset.online
        extras = {RETURN_TO_GO: (), TIMESTEP: ()} if is_offline else _memories([setup.model_config])
    return {(): Layout(setup.spaces, stacks, extras, whole_episodes=bool(job.replay.hindsight))}


def _layout_for_agents(trained: Role | TeamLayout) -> Layout:
    if isinstance(trained, TeamLayout):
        extras = _memories([trained.policies[name] for name in trained.played_by])
        spaces, seats = trained.stored_spaces, len(trained.sides)
        return Layout(spaces, Stacks(), extras, reward_shape=(trained.size,), truncations=TRUNCATED, seats=seats)
    assert trained.model_config
    return Layout(trained.model_config.spaces, Stacks(), _memories([trained.model_config]), seats=len(trained.agents))


def _memories(models: list[ModelConfig]) -> dict[str, tuple[int, ...]]:
    """Gives the shape of these policies' hidden states end to end, if they are recurrent."""
    if (core := models[0].network.memory) == "none":
        return {}
    from trouper.networks.torch_policy import memory_width  # A recurrent policy needs torch anyway.

    with refusing_the_job(core, "build and run", ("network", "memory")):
        return {MEMORY: (sum(map(memory_width, models)),)}
