"""Running the user's own algorithm. docs/extending.md is its contract."""

import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trouper.algorithms.base import Round, Update, assess
from trouper.algorithms.batch import Batch
from trouper.algorithms.settings.on_policy import OwnSettings
from trouper.arrays import State, on_host
from trouper.devices.base import Device
from trouper.devices.team import Team
from trouper.errors import JobError
from trouper.networks.actor_critic import ActorCritic
from trouper.variables import filled_in

_KEY = ("algorithm",)
_RESERVED = (
    "endings",
    "successes",
    "env_steps",
    "seconds",
    "episodes",
    "episode_return",
    "episode_length",
    "steps_per_second",
)


class Evaluation(NamedTuple):
    """What the model makes of a rollout now. Each is [T, B], and has gradients."""

    log_probs: Tensor
    entropies: Tensor
    values: Tensor
    next_values: Tensor  # of the observation that the step led to, which at an episode's end is its final one


class Rollout:
    """A round of T steps of B envs, as an algorithm of your own gets it. Tensors are [T, B, ...].

    Attributes:
        observations: Raw, by name, with a last row that follows the last step.
        actions: As the policy drew them, before any shift, scaling or clipping.
        log_probs: Of those actions, under the weights that acted.
        valid: False for a step that only reset an env. Give it no weight.
        env_steps: Before this round, of the job's `total_steps`.
    """

    def __init__(self, model: ActorCritic, batch: Batch, now: Round) -> None:
        self._model, self._batch = model, batch
        self.observations, self.actions, self.log_probs = batch.observations, batch.actions, batch.log_probs
        self.rewards, self.terminated, self.truncated = batch.rewards, batch.terminated, batch.truncated
        self.valid, self.env_steps, self.total_steps = batch.valid, now.env_steps, now.total_steps

    def evaluate(self) -> Evaluation:
        found = assess(self._model, self._batch)
        log_probs, entropies = (x.reshape(self.valid.shape) for x in (found.log_probs, found.entropies))
        return Evaluation(log_probs, entropies, found.values, found.next_values)


class Own:
    def __init__(self, model: ActorCritic, settings: OwnSettings, device: Device, team: Team) -> None:
        self._model, self._name, self._device = model, settings.name, device
        model.use_plain_layers()
        build = model.blueprint.code.find(settings.name, _KEY)
        self._own = build(model, **_arguments(build, settings))
        if lacking := [name for name in ("update", "state_dict", "load_state_dict") if not hasattr(self._own, name)]:
            raise JobError(
                f"{self._name} needs the methods update, state_dict and load_state_dict; add {lacking[0]}", _KEY
            )

    def update(self, batch: Batch, now: Round) -> Update:
        given = self._own.update(Rollout(self._model, batch, now)) or {}
        if not isinstance(given, Mapping) or given.keys() & _RESERVED:
            raise JobError(f"update() must return a dict of numbers, named other than {', '.join(_RESERVED)}")
        metrics: dict[str, Tensor | float] = {
            str(name): float(torch.as_tensor(value).detach()) for name, value in given.items()
        }
        return Update(int(metrics.pop("updates", 1)), metrics)

    def state(self) -> State:
        return {"own": _plain(self._own.state_dict())}

    def load(self, state: State) -> None:
        self._own.load_state_dict(_original(state["own"], self._device))


def _arguments(build: Callable[..., Any], settings: OwnSettings) -> dict[str, Any]:
    signature = inspect.signature(build)
    arguments: dict[str, Any] = filled_in(settings.model_extra or {})
    if "gamma" in signature.parameters:
        arguments["gamma"] = settings.gamma
    try:
        signature.bind(None, **arguments)
    except TypeError as error:
        takes = ", ".join(list(signature.parameters)[1:]) or "nothing"
        raise JobError(f"{settings.name}: {error}. After the model, it takes: {takes}", _KEY) from None
    return arguments


def _plain(value: Any) -> Any:
    """What a checkpoint can hold, with each value's kind beside it."""
    if isinstance(value, Tensor):
        return ["tensor" if value.is_cpu else "device tensor", on_host(value)]
    if isinstance(value, np.ndarray):
        return ["value", value.copy()]
    if isinstance(value, Mapping):
        return ["dict", [[_plain(key), _plain(inner)] for key, inner in value.items()]]
    if isinstance(value, list | tuple):
        return ["list" if isinstance(value, list) else "tuple", [_plain(inner) for inner in value]]
    if value is None or isinstance(value, str | numbers.Real | np.bool_):
        return ["value", value.item() if isinstance(value, np.generic) else value]
    raise JobError(
        f"state_dict() holds a {type(value).__name__}; use tensors, arrays, numbers, text, lists and dicts", _KEY
    )


def _original(plain: Any, device: Device) -> Any:
    kind, value = plain
    if kind == "dict":
        return {_original(key, device): _original(inner, device) for key, inner in value}
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(_original(inner, device) for inner in value)
    if kind == "device tensor":
        return device.restore(value)
    return torch.tensor(value) if kind == "tensor" else np.array(value) if isinstance(value, np.ndarray) else value
