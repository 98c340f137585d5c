"""What a learner is told about its job."""

from dataclasses import dataclass, replace

from trouper.agents import MAIN
from trouper.algorithms.configs.exploration import RndSettings
from trouper.algorithms.loading import AlgorithmSpec
from trouper.devices.settings import DeviceSettings
from trouper.experience import Owner
from trouper.networks.model_config import TrainedModel
from trouper.networks.team_layout import TeamLayout
from trouper.randomness import derive_seed
from trouper.replay.settings import ReplaySettings
from trouper.rollout.setup import Setup


@dataclass(frozen=True)
class LearnerPlan:
    setup: Setup
    algorithm: AlgorithmSpec
    total_steps: int
    threads: int
    device: DeviceSettings
    replay: ReplaySettings | None
    shard_sizes: tuple[int, ...]
    learners: int
    unit: int  # each learner's envs start at a multiple of it
    has_dataset: bool = False
    rnd: RndSettings | None = None
    teacher: TrainedModel | None = None
    team: TeamLayout | None = None  # if this learner trains one, and not the one policy of its `setup`
    keeps_average: bool = False  # of the policy, in a league
    rank: int = 0

    @property
    def own_code(self) -> str:
        """The names of the user's algorithm and networks, for a message."""
        names = [self.algorithm.name, *(own.name for own in self.setup.model_config.network.own_modules)]
        names.append(self.algorithm.config().named_symmetry or "")
        return " with ".join(dict.fromkeys(name for name in names if ":" in name))

    def by_owner(self) -> dict[Owner, "LearnerPlan"]:
        """Gives a plan for each policy or team that learns. A job with one agent has only this one."""
        if not (agent_spec := self.setup.agent_spec):
            return {(): self}
        plans = {}
        for owner, trained in agent_spec.trained.items():
            team = trained if isinstance(trained, TeamLayout) else None
            config = next(iter(trained.policies.values())) if isinstance(trained, TeamLayout) else trained.model_config
            assert config
            setup = Setup(derive_seed(self.setup.seed, *owner), config)
            keeps_average = bool(agent_spec.league and agent_spec.league.average) and owner[0] == MAIN
            plans[owner] = replace(self, setup=setup, team=team, keeps_average=keeps_average)
        return plans
