"""The job's `algorithm` section. It stands apart from the algorithms so that reading a job needs no torch."""

from trouper.algorithms.settings.off_policy import DqnSettings, SacSettings, Td3Settings
from trouper.algorithms.settings.on_policy import ImpalaSettings, PpoSettings

AlgorithmSettings = PpoSettings | ImpalaSettings | SacSettings | Td3Settings | DqnSettings
ALGORITHMS: dict[str, type[AlgorithmSettings]] = {
    "ppo": PpoSettings,
    "impala": ImpalaSettings,
    "sac": SacSettings,
    "td3": Td3Settings,
    "dqn": DqnSettings,
}
