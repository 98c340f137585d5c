"""Learning from mirrored steps too, as rsl_rl does (Mittal et al., 2024, arXiv:2403.04359)."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trouper.batches.rollout import Minibatch, Rollout
from trouper.devices.tensors import torch_dtype
from trouper.errors import JobError
from trouper.networks.encoder import Inputs
from trouper.networks.model import Model
from trouper.networks.own_modules import TRIAL_ROWS

_KEY = ("algorithm", "symmetry")
_INPUTS, _ACTIONS = "mirrored_inputs_", "mirrored_actions_"  # how the names of its columns start


class Symmetry:
    """It holds the user's object, whose `observations` and `actions` each give a mirror image or a list of them."""

    def __init__(self, kind: Callable[[], Any], model: Model) -> None:
        """Builds the user's class, and tries it on a few rows of zeros."""
        try:
            inspect.signature(kind).bind()
        except TypeError:
            raise JobError("algorithm.symmetry must be a class that takes no arguments", _KEY) from None
        self._mirror, self._model, spaces = kind(), model, model.spaces
        for name in ("observations", "actions"):
            if not callable(getattr(self._mirror, name, None)):
                raise JobError(f"algorithm.symmetry needs a method named {name}", _KEY)
        if spaces.has_mask_in_info:
            raise JobError("algorithm.symmetry can't mirror a mask in info; put it in the observation", _KEY)
        zeros = partial(torch.zeros, TRIAL_ROWS, device=model.device)
        raw = {leaf.name: zeros(*leaf.shape, dtype=torch_dtype(leaf.numpy_dtype)) for leaf in spaces.leaves}
        self._images(raw, zeros(dtype=torch.int64) if model.is_discrete else zeros(spaces.columns))

    def columns(self, rollout: Rollout) -> dict[str, Inputs | Tensor]:
        """Gives the mirror images of the steps, for `Rollout.minibatches`."""
        raw = {name: values[:-1].flatten(0, 1) for name, values in rollout.observations.items()}
        columns: dict[str, Inputs | Tensor] = {}
        for index, (observations, actions) in enumerate(self._images(raw, rollout.actions.flatten(0, 1))):
            columns[f"{_INPUTS}{index}"] = self._model.normalize(observations)
            columns[f"{_ACTIONS}{index}"] = actions.reshape(rollout.actions.shape)
        return columns

    def augmented(self, batch: Minibatch) -> Minibatch:
        """Adds each step's mirror images, with its own old log-probability, advantage and target."""
        inputs, actions = [batch.inputs, *_named(batch, _INPUTS)], [batch.actions, *_named(batch, _ACTIONS)]
        own = {name: x for name, x in vars(batch).items() if isinstance(x, Tensor) and not name.startswith(_ACTIONS)}
        columns = {name: torch.cat([x] * len(inputs)) for name, x in own.items()}
        columns |= {"actions": torch.cat(actions), "weights": columns["weights"] / len(inputs)}
        return Minibatch(inputs=Inputs.cat(inputs), **columns)

    def loss(self, batch: Minibatch) -> Tensor:
        """Gives the squared gap between the mean action in a mirror image, and the mirror image of the mean action."""
        with torch.no_grad():
            wanted = self._mirrored_actions(self._model.distribution(batch.inputs).mode())
        found = [self._model.distribution(inputs).mode() for inputs in _named(batch, _INPUTS)]
        return batch.mean((torch.stack(found) - torch.stack(wanted)).square().mean((0, 2)))

    def _images(self, raw: dict[str, Tensor], actions: Tensor) -> list[tuple[dict[str, Tensor], Tensor]]:
        copies = self._model.spaces.nest(lambda leaf: raw[leaf.name].clone())
        observations = [self._by_name(own, raw) for own in _listed(self._mirror.observations(copies))]
        mirrored = self._mirrored_actions(actions)
        if len(mirrored) != len(observations) or not mirrored:
            counts = f"{len(observations)} mirror images of the observations, and {len(mirrored)} of the actions"
            raise JobError(f"algorithm.symmetry gives {counts}; give as many of each, and at least one", _KEY)
        return list(zip(observations, mirrored, strict=True))

    def _mirrored_actions(self, actions: Tensor) -> list[Tensor]:
        return [_shaped_like(actions, own, "actions") for own in _listed(self._mirror.actions(actions.clone()))]

    def _by_name(self, image: Any, raw: dict[str, Tensor]) -> dict[str, Tensor]:
        found = {}
        for leaf in self._model.spaces.leaves:
            value = image
            for key in leaf.path:
                value = value.get(key) if isinstance(value, Mapping) else None
            found[leaf.name] = _shaped_like(raw[leaf.name], value, leaf.label)
        return found


def _named(batch: Minibatch, start: str) -> list[Any]:
    return [column for name, column in vars(batch).items() if name.startswith(start)]


def _listed(images: Any) -> list[Any]:
    return list(images) if isinstance(images, list | tuple) else [images]


def _shaped_like(original: Tensor, image: Any, label: str) -> Tensor:
    if not isinstance(image, Tensor):
        raise JobError(f"algorithm.symmetry gives no tensor for {label}; give every part, changed or not", _KEY)
    if image.shape != original.shape:
        shapes = f"{tuple(original.shape)}, not {tuple(image.shape)}"
        message = f"algorithm.symmetry must give {label} of shape {shapes}; give several mirror images as a list"
        raise JobError(message, _KEY)
    return image.to(original.dtype)
