"""The job's `dataset` section."""

import os
import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from trouper.settings import BoolOrAuto, Section, as_list

_ID = re.compile(r"([-\w]+/)*[-\w]+-v\d+")


def is_id(name: str) -> bool:
    """Whether it reads as one of Minari's, such as mujoco/hopper/expert-v0. Any other name is a folder's."""
    return bool(_ID.fullmatch(name))


class DatasetSettings(Section):
    names: Annotated[tuple[str, ...], BeforeValidator(as_list), Field(min_length=1, max_length=64)]
    """Minari ids or folders. `dataset: NAME` and `dataset: [A, B]` are short for this."""
    online: BoolOrAuto = "auto"
    """Whether the env is stepped too, once the datasets are in the replay. `auto` is false for BC and IQL."""

    @classmethod
    def _long_form(cls, value: Any) -> Any:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        return {"names": value} if isinstance(value, str | list | tuple) else value
