"""What every worker is told about its job."""

from dataclasses import dataclass

from trouper.algorithms.settings.base import BaseSettings
from trouper.datasets.lanes import Lanes
from trouper.devices.settings import DeviceSettings
from trouper.envs.source import EnvSource
from trouper.networks.blueprint import Blueprint
from trouper.replay.settings import ReplaySettings
from trouper.spaces import Spaces
from trouper.workers.agent_spec import AgentSpec


@dataclass(frozen=True)
class Setup:
    seed: int
    blueprint: Blueprint  # with several agents, of the first policy that learns
    agent_spec: AgentSpec | None = None
    timeout_s: float = 300.0  # of one call into an env

    @property
    def spaces(self) -> Spaces:
        return self.blueprint.spaces


@dataclass(frozen=True)
class ShardPlan:
    index: int
    source: EnvSource
    envs: int
    length: int
    info_keys: bool | tuple[str, ...]
    epsilon_power: float
    reward_clip: float | None
    return_gamma: float | None  # if the learner needs running returns
    least_columns: int = 1  # of a policy's fragment, where there are several agents
    lanes: Lanes | None = None  # its part of the job's dataset

    @property
    def acts_on(self) -> DeviceSettings | None:
        """None where the policy may as well run in NumPy."""
        return self.source.device if self.source.tensors or self.source.on_gpu else None


@dataclass(frozen=True)
class LearnerPlan:
    setup: Setup
    algorithm: BaseSettings
    total_steps: int
    threads: int
    device: DeviceSettings
    replay: ReplaySettings | None
    shard_sizes: tuple[int, ...]
    learners: int
    unit: int  # each learner's envs start at a multiple of it
    has_dataset: bool = False
    rank: int = 0
