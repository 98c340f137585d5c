"""What a learner is told about its job."""

from dataclasses import dataclass

from trouper.algorithms.configs.exploration import RndSettings
from trouper.algorithms.loading import AlgorithmSpec
from trouper.devices.settings import DeviceSettings
from trouper.networks.model_config import TrainedModel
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
    rank: int = 0

    @property
    def own_code(self) -> str:
        """The names of the user's algorithm and networks, for a message."""
        names = [self.algorithm.name, *(own.name for own in self.setup.model_config.network.own_modules)]
        return " with ".join(dict.fromkeys(name for name in names if ":" in name))
