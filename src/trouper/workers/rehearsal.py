"""Building the user's own encoder and algorithm once, so that a mistake in them refuses the job."""

import pkgutil

from trouper.algorithms.settings.base import BaseSettings
from trouper.envs.faults import refusing_the_job
from trouper.networks.actor_critic import ActorCritic
from trouper.networks.blueprint import Blueprint
from trouper.networks.model import ActingModel
from trouper.randomness import GlobalGenerators


def rehearse(blueprint: Blueprint, algorithm: BaseSettings) -> int:
    """Gives the size of the weights, in bytes."""
    with GlobalGenerators(0, "rehearsal").active():
        with refusing_the_job(blueprint.network.encoder, "build and run", ("network", "encoder")):
            model = ActingModel(blueprint) if blueprint.head.from_replay else ActorCritic(blueprint)
            size = sum(tensor.numpy().nbytes for tensor in model.state_dict().values())
        with refusing_the_job(algorithm.name, "start", ("algorithm",)):
            built = pkgutil.resolve_name(algorithm.implementation)(model, algorithm)
            built.load(built.state())
    return size
