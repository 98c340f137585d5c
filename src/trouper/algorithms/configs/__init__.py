"""The job's `algorithm` section. It stands apart from the algorithms so that reading a job needs no torch."""

from typing import Annotated, Any

from pydantic import Discriminator, PlainSerializer, SerializationInfo, Tag

from trouper.algorithms.configs.actor_critics import CrossQConfig, FlashSacConfig, SacConfig, Td3Config, TqcConfig
from trouper.algorithms.configs.base import AlgorithmConfig
from trouper.algorithms.configs.dqn import DqnConfig
from trouper.algorithms.configs.offline import BcConfig, CqlConfig, DistillConfig, DtConfig, IqlConfig, Td3BcConfig
from trouper.algorithms.configs.on_policy import (
    AutoConfig,
    ImpalaConfig,
    MmdConfig,
    OwnConfig,
    PpgConfig,
    PpoConfig,
    PqnConfig,
)
from trouper.algorithms.configs.teams import MaddpgConfig, QmixConfig, VdnConfig

OWN = "module:name"  # the kind of every algorithm of the user's
ALGORITHMS: dict[str, type[AlgorithmConfig]] = {
    "ppo": PpoConfig,
    "impala": ImpalaConfig,
    "ppg": PpgConfig,
    "pqn": PqnConfig,
    "mmd": MmdConfig,
    "sac": SacConfig,
    "tqc": TqcConfig,
    "crossq": CrossQConfig,
    "td3": Td3Config,
    "dqn": DqnConfig,
    "flashsac": FlashSacConfig,
    "bc": BcConfig,
    "iql": IqlConfig,
    "cql": CqlConfig,
    "td3_bc": Td3BcConfig,
    "dt": DtConfig,
    "distill": DistillConfig,
    "vdn": VdnConfig,
    "qmix": QmixConfig,
    "maddpg": MaddpgConfig,
}
KINDS: dict[str, type[AlgorithmConfig]] = {**ALGORITHMS, "auto": AutoConfig, OWN: OwnConfig}


def kind_of(section: Any) -> str | None:
    if not isinstance(section, dict | AlgorithmConfig):
        return None
    name = section.get("name") if isinstance(section, dict) else section.name
    return OWN if isinstance(name, str) and ":" in name else str(name)


def _as_data(config: AlgorithmConfig, info: SerializationInfo) -> Any:
    """Once a job has been resolved, its config may be of a class of the user's."""
    return config.model_dump(mode=info.mode)


AlgorithmSettings = Annotated[
    Annotated[PpoConfig, Tag("ppo")]
    | Annotated[ImpalaConfig, Tag("impala")]
    | Annotated[PpgConfig, Tag("ppg")]
    | Annotated[PqnConfig, Tag("pqn")]
    | Annotated[MmdConfig, Tag("mmd")]
    | Annotated[SacConfig, Tag("sac")]
    | Annotated[TqcConfig, Tag("tqc")]
    | Annotated[CrossQConfig, Tag("crossq")]
    | Annotated[FlashSacConfig, Tag("flashsac")]
    | Annotated[Td3Config, Tag("td3")]
    | Annotated[DqnConfig, Tag("dqn")]
    | Annotated[BcConfig, Tag("bc")]
    | Annotated[IqlConfig, Tag("iql")]
    | Annotated[CqlConfig, Tag("cql")]
    | Annotated[Td3BcConfig, Tag("td3_bc")]
    | Annotated[DtConfig, Tag("dt")]
    | Annotated[DistillConfig, Tag("distill")]
    | Annotated[VdnConfig, Tag("vdn")]
    | Annotated[QmixConfig, Tag("qmix")]
    | Annotated[MaddpgConfig, Tag("maddpg")]
    | Annotated[AutoConfig, Tag("auto")]
    | Annotated[OwnConfig, Tag(OWN)],
    Discriminator(kind_of),
    PlainSerializer(_as_data),
]
