"""What an actor is told about its job and its shards."""

from dataclasses import dataclass

from trouper.datasets.split import DatasetSplit
from trouper.devices.settings import DeviceSettings
from trouper.envs.calls import EnvCall, PastCall
from trouper.envs.source import EnvSource
from trouper.networks.model_config import ModelConfig
from trouper.rollout.agent_spec import AgentSpec
from trouper.rollout.central.messages import Endpoint
from trouper.spaces import Spaces


@dataclass(frozen=True)
class Setup:
    seed: int
    model_config: ModelConfig  # with several agents, of the first policy that learns
    agent_spec: AgentSpec | None = None
    timeout_s: float = 300.0  # of one call into an env

    @property
    def spaces(self) -> Spaces:
        return self.model_config.spaces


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
    noise_correlation: float = 0.0
    warmup_correlation: float = 0.0  # the least one in the first `warmup_fragments`
    warmup_fragments: int = 0
    keeps_memories: bool = False  # whether a replay needs the hidden state of every step
    has_replay: bool = False
    least_columns: int = 1  # of a policy's fragment, where there are several agents
    dataset: DatasetSplit | None = None  # its part of the job's dataset
    calls: tuple[tuple[int, EnvCall], ...] = ()  # that a rebuilt one has had, each with the fragment that it preceded
    server: Endpoint | None = None  # which runs its policy, with central inference

    def correlation_in(self, fragment: int) -> float:
        """Gives the correlation of the noise on Box actions."""
        return max(self.noise_correlation, self.warmup_correlation if fragment < self.warmup_fragments else 0)

    def past_calls(self, step: int) -> list[PastCall]:
        """For envs that have taken so many steps."""
        return [PastCall(step - fragment * self.length, call) for fragment, call in self.calls]

    @property
    def acts_on(self) -> DeviceSettings | None:
        """None where the policy may as well run in NumPy."""
        return self.source.device if self.source.tensors or self.source.on_gpu else None
