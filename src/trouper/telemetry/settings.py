"""The job's `tracking` section."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from trouper.settings import AnyCase, Names, Section, Switch


def _as_keys(value: Any) -> Any:
    if isinstance(value, str):
        return (value,)
    if isinstance(value, bool) or (isinstance(value, list | tuple) and all(isinstance(k, str) for k in value)):
        return value
    raise ValueError("must be true, false, or a list of keys of the env's info")


def _project(name: str) -> str:
    if not 0 < len(name) <= 128 or set(name) & set("/\\#?%:,"):
        raise ValueError("must have from 1 to 128 characters, and none of / \\ # ? % : ,")
    return name


class WandbSettings(Section):
    """It has no key for the API key, since the job is written into the run folder."""

    project: Annotated[str, AfterValidator(_project)] | None = None
    """The project. By default it is `WANDB_PROJECT`, or else `trouper`. `wandb: my-project` is short for this, and
    `wandb: true` takes every default."""
    entity: str | None = None
    """As in W&B."""
    name: str | None = None
    """The run's name. By default it is `WANDB_NAME`, or else the run folder's or the submitted job's."""
    group: str | None = None
    """As in W&B."""
    tags: Names = ()
    """As in W&B, which gets the first 64 characters of each."""
    mode: Annotated[Literal["online", "offline"] | None, AnyCase] = None
    """W&B's mode. By default it is `WANDB_MODE`, or else `online`."""
    video: bool = True
    """Films an episode at the end, if [the env can](export.md#video)."""

    @classmethod
    def _long_form(cls, value: Any) -> Any:
        return {"project": value} if isinstance(value, str) else value


class TrackingSettings(Section):
    tensorboard: bool = True
    """Writes the run folder's `tensorboard/`."""
    wandb: Annotated[WandbSettings | None, Switch] = None
    """[Weights & Biases](monitoring.md#weights--biases)."""
    info: Annotated[bool | tuple[str, ...], BeforeValidator(_as_keys)] = False
    """Keys of the env's `info` to log, as `[success, score.left]`, or `true` for its first 100 numbers."""
