"""The base of all that the store holds as JSON."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class Data(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    def but(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)
