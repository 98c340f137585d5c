"""Telling actors what the learner's policies make of a few observations, so that they can check their own."""

import numpy as np

from trouper.arrays import Array, Tree, on_host
from trouper.devices.base import Device
from trouper.experience import Fragment
from trouper.learner.models import AnyModel, policies_of
from trouper.networks.team_layout import ACTING
from trouper.networks.team_model import TeamModel
from trouper.networks.torch_policy import probe_outputs
from trouper.weights import Probe

_ROWS = 4


def new_probes(model: AnyModel, device: Device, fragment: Fragment | None, last: dict[str, Probe]) -> dict[str, Probe]:
    """Takes a few of the fragment's first observations for each policy, or else those of its `last` probe."""
    probes = {}
    for start, policy in policies_of(model).items():
        observations, memory = (last[start].observations, last[start].memory) if start in last else (None, None)
        if fragment:
            seen, memories, valid = _first_step(model, start, fragment)
            if len(envs := np.flatnonzero(valid)[:_ROWS]):
                names = [leaf.name for leaf in policy.spaces.leaves if not leaf.critic_only]
                observations = {name: on_host(seen[name][0])[envs] for name in names}
                missing = (policy.memory.width if policy.memory else 0) - memories.shape[1]  # from a dataset's steps
                memory = np.pad(memories[envs], [(0, 0), (0, missing)])
        if observations is not None and memory is not None:
            probes[start] = Probe(observations, memory, probe_outputs(policy, device, observations, memory))
    return probes


def _first_step(model: AnyModel, start: str, fragment: Fragment) -> tuple[Tree, Array, Array]:
    """Gives a policy's observations, its hidden states before the first, and where it acted on that."""
    valid, memories = on_host((fragment.valid[0], fragment.memory))
    if not isinstance(model, TeamModel):
        return fragment.observations, memories, valid
    position = model.layout.played_by.index(start.removesuffix("/"))
    seen, acted = model.layout.observations_at(position, fragment.observations), fragment.observations[ACTING][0]
    return seen, memories[:, model.memory_columns()[position]], valid & acted[:, position]
