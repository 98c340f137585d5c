"""The job's `algorithm` section. It stands apart from the algorithms so that reading a job needs no torch."""

from typing import Annotated, Any

from pydantic import Discriminator, Tag

from trouper.algorithms.settings.base import BaseSettings
from trouper.algorithms.settings.off_policy import DqnSettings, SacSettings, Td3Settings
from trouper.algorithms.settings.offline import BcSettings, IqlSettings
from trouper.algorithms.settings.on_policy import ImpalaSettings, OwnSettings, PpoSettings

OWN = "module:name"  # the kind of every algorithm of the user's
ALGORITHMS: dict[str, type[BaseSettings]] = {
    "ppo": PpoSettings,
    "impala": ImpalaSettings,
    "sac": SacSettings,
    "td3": Td3Settings,
    "dqn": DqnSettings,
    "bc": BcSettings,
    "iql": IqlSettings,
}
KINDS: dict[str, type[BaseSettings]] = {**ALGORITHMS, OWN: OwnSettings}


def kind_of(section: Any) -> str | None:
    if not isinstance(section, dict | BaseSettings):
        return None
    name = section.get("name") if isinstance(section, dict) else section.name
    return OWN if isinstance(name, str) and ":" in name else str(name)


AlgorithmSettings = Annotated[
    Annotated[PpoSettings, Tag("ppo")]
    | Annotated[ImpalaSettings, Tag("impala")]
    | Annotated[SacSettings, Tag("sac")]
    | Annotated[Td3Settings, Tag("td3")]
    | Annotated[DqnSettings, Tag("dqn")]
    | Annotated[BcSettings, Tag("bc")]
    | Annotated[IqlSettings, Tag("iql")]
    | Annotated[OwnSettings, Tag(OWN)],
    Discriminator(kind_of),
]
