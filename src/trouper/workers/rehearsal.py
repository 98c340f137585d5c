"""Building the user's own encoder and algorithm once, so that a mistake in them refuses the job."""

import pkgutil

import torch
from torch import Tensor

from trouper.algorithms.settings.base import BaseSettings
from trouper.arrays import Tree, on_host
from trouper.devices.base import Device
from trouper.devices.team import ALONE
from trouper.envs.faults import refusing_the_job
from trouper.errors import JobError
from trouper.networks.blueprint import Blueprint
from trouper.networks.model import Model
from trouper.networks.torch_policy import new_model
from trouper.randomness import GlobalGenerators

_KEY = ("network", "encoder")


def rehearse(blueprint: Blueprint, algorithm: BaseSettings) -> int:
    """Gives the size of the weights, in bytes."""
    with GlobalGenerators(0, "rehearsal").active():
        with refusing_the_job(blueprint.network.encoder, "build and run", _KEY):
            model = new_model(blueprint)
            size = sum(array.nbytes for array in _arrays(model).values())
            if blueprint.network.own_encoder and (fault := _impurity(model, new_model(blueprint))):
                raise JobError(
                    f"{blueprint.network.encoder} would differ between the learner and actors: {fault}", _KEY
                )
        with refusing_the_job(algorithm.name, "start", ("algorithm",)):
            built = pkgutil.resolve_name(algorithm.implementation)(model, algorithm, Device(), ALONE)
            built.load(built.state())
    return size


@torch.no_grad()
def _impurity(model: Model, other: Model) -> str:
    """Why an observation's features don't follow from it and the broadcast weights alone, if they don't."""

    def same(first: Tensor, second: Tensor) -> bool:
        return torch.allclose(first, second, rtol=1e-3, atol=1e-4, equal_nan=True)

    inputs, before = {leaf.name: torch.rand(5, *leaf.input_shape) for leaf in model.spaces.visible}, _arrays(model)
    features = model.encoder(inputs)
    if changed := [name for name, array in _arrays(model).items() if array.tobytes() != before[name].tobytes()]:
        return f"its forward pass changes {changed[0].partition('module.')[2]}; leave running statistics to `normalize`"
    if not same(features, model.encoder(inputs)):
        return (
            "it gives other features for the same observations; draw no random numbers, and keep no state, in forward"
        )
    if not same(features[:2], model.encoder({name: values[:2] for name, values in inputs.items()})):
        return "one observation's features depend on the others in its batch; use LayerNorm for batch statistics"
    other.take(before)
    if not same(features, other.encoder(inputs)):
        return "it holds random values outside its state_dict; keep them with register_buffer"
    return ""


def _arrays(model: Model) -> Tree:
    return dict(on_host(model.state_dict()))
