"""Learning from mirrored steps too, as rsl_rl does (Mittal et al., 2024, arXiv:2403.04359)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trouper.batches.rollout import Minibatch, Rollout
from trouper.errors import JobError
from trouper.networks.encoder import Inputs
from trouper.networks.model import Model
from trouper.spaces import MASK

_KEY = ("algorithm", "symmetry")


class Symmetry:
    """It holds the user's object, whose `observations` and `actions` each give a mirror image or a list of them."""

    def __init__(self, mirror: Any, model: Model) -> None:
        self._mirror, self._model = mirror, model
        if lacking := [name for name in ("observations", "actions") if not callable(getattr(mirror, name, None))]:
            raise JobError(f"algorithm.symmetry needs a method named {lacking[0]}", _KEY)

    def columns(self, rollout: Rollout) -> dict[str, Inputs]:
        """Gives the mirror images of the observations, for `Rollout.minibatches`."""
        raw = {name: values[:-1].flatten(0, 1) for name, values in rollout.observations.items()}
        images = _listed(self._mirror.observations(self._nested(raw)))
        return {f"mirrored_{i}": self._model.normalize(self._by_name(image, raw)) for i, image in enumerate(images)}

    def augmented(self, batch: Minibatch) -> Minibatch:
        """Adds each step's mirror images, with its own old log-probability, advantage and target."""
        inputs, actions = self._images(batch, batch.actions)
        copies = 1 + len(inputs)
        columns = {name: torch.cat([own] * copies) for name, own in vars(batch).items() if isinstance(own, Tensor)}
        columns |= {"actions": torch.cat([batch.actions, *actions]), "weights": columns["weights"] / copies}
        return Minibatch(inputs=Inputs.cat([batch.inputs, *inputs]), **columns)

    def loss(self, batch: Minibatch) -> Tensor:
        """Gives the squared gap between the mean action in a mirror image, and the mirror image of the mean action."""
        with torch.no_grad():
            inputs, wanted = self._images(batch, self._model.distribution(batch.inputs).mode())
        gaps = [self._model.distribution(own).mode() - actions for own, actions in zip(inputs, wanted, strict=True)]
        return batch.mean(torch.stack(gaps).square().mean((0, 2)))

    def _images(self, batch: Minibatch, actions: Tensor) -> tuple[list[Inputs], list[Tensor]]:
        inputs = [own for name, own in vars(batch).items() if name.startswith("mirrored_")]
        mirrored = _listed(self._mirror.actions(actions.clone()))
        if len(mirrored) != len(inputs):
            counts = f"{len(inputs)} mirror images of the observations, and {len(mirrored)} of the actions"
            raise JobError(f"algorithm.symmetry gives {counts}; give as many of each", _KEY)
        return inputs, [_shaped_like(actions, own, "actions") for own in mirrored]

    def _nested(self, raw: dict[str, Tensor]) -> Any:
        """Gives copies, nested as the env gave them."""
        root: dict[Any, Any] = {}
        for leaf in (leaf for leaf in self._model.spaces.leaves if not leaf.in_info):
            place, (*keys, last) = root, ("", *leaf.path)
            for key in keys:
                place = place.setdefault(key, {})
            place[last] = raw[leaf.name].clone()
        return root[""]

    def _by_name(self, image: Any, raw: dict[str, Tensor]) -> dict[str, Tensor]:
        found = {}
        for leaf in self._model.spaces.leaves:
            if leaf.name == MASK and leaf.in_info:
                raise JobError(
                    "algorithm.symmetry can't mirror an action mask in info; put it in the observation", _KEY
                )
            value = image
            for key in leaf.path:
                value = value.get(key) if isinstance(value, Mapping) else None
            found[leaf.name] = _shaped_like(raw[leaf.name], value, leaf.label)
        return found


def _listed(images: Any) -> list[Any]:
    return images if isinstance(images, list) else [images]


def _shaped_like(original: Tensor, image: Any, label: str) -> Tensor:
    if not isinstance(image, Tensor) or image.shape != original.shape:
        given = tuple(image.shape) if isinstance(image, Tensor) else type(image).__name__
        raise JobError(f"algorithm.symmetry must give {label} of shape {tuple(original.shape)}, not {given}", _KEY)
    return image.to(original.dtype)
