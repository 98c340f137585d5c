"""Deciding, from the job's `network` section, how each leaf of an observation reaches the networks."""

import logging
from typing import Literal

from trouper.errors import JobError, Key
from trouper.hints import nearest
from trouper.networks.settings import NetworkSettings
from trouper.spaces import Leaf, Spaces

log = logging.getLogger(__name__)

_LEAST_SIDE = 5  # Anything narrower is flattened.


def route(spaces: Spaces, network: NetworkSettings, trained: Spaces | None = None) -> Spaces:
    """Marks the pictures and the entities, what only the critic sees, and which elements share their running moments.

    Weights that have been `trained` get each leaf as they did.
    """
    spaces = spaces.encoded_like(trained) if trained else spaces
    hidden = {leaf.name for key in network.critic_only for leaf in under(key, spaces, ("network", "critic_only"))}
    if len(hidden) == len(spaces.visible):
        raise JobError("network.critic_only leaves the policy nothing to see", ("network", "critic_only"))
    hidden |= {leaf.name for leaf in spaces.privileged}
    leaves = [route_leaf(leaf, network, leaf.name in hidden) for leaf in spaces.leaves]
    if network.encoder in ("resnet", "spatial_softmax") and not any(leaf.channels for leaf in leaves):
        log.warning(f"network.encoder {network.encoder} has no effect, because the observation holds no picture")
    if network.encoder == "attention" and not any(leaf.entities for leaf in leaves):
        message = "network.encoder attention needs a Sequence, or a Box with a row of features for each entity"
        raise JobError(message, ("network", "encoder"))
    return Spaces(leaves=tuple(leaves), action=spaces.action)


def route_leaf(leaf: Leaf, network: NetworkSettings, critic_only: bool) -> Leaf:
    convolved = network.encoder != "flat" and (critic_only or not network.own_encoder)
    entities = bool(leaf.element) or (network.encoder == "attention" and _is_a_table(leaf))
    channels = _channels(leaf, network) if convolved and not entities else None
    shared = [axis for axis in leaf.shared_axes if axis != _feature_axis(leaf, network)]
    return leaf.changed(critic_only=critic_only, channels=channels, entities=entities, shared_axes=shared)


def under(key: str, spaces: Spaces, place: Key) -> list[Leaf]:
    """The leaves at a key of the observation, which the job names in this `place`."""
    if found := [leaf for leaf in spaces.inputs if f"{leaf.name}.".startswith(f"obs.{key}.")]:
        return found
    keys = [leaf.name.removeprefix("obs.") for leaf in spaces.inputs if leaf.path]
    meant = nearest(key, keys)
    advice = f"did you mean {meant}? " if meant else ""
    advice += f"Its keys are: {', '.join(keys)}" if keys else "it needs a Dict or Tuple observation"
    raise JobError(f"{'.'.join(map(str, place))} names {key!r}, which the observation lacks; {advice}", place)


def _is_a_table(leaf: Leaf) -> bool:
    return leaf.kind in ("real", "binary") and len(leaf.shape) == 2


def _feature_axis(leaf: Leaf, network: NetworkSettings) -> int | None:
    """The one that tells kinds of number apart: a row's entries, or a picture's channels. A plain grid has none."""
    if len(leaf.shape) == 2 and leaf.numpy_dtype.kind in "iu" and (leaf.codes or leaf.shape[0] == leaf.shape[1]):
        return None
    return len(leaf.shape) - (3 if len(leaf.shape) > 2 and _channels(leaf, network) == "first" else 1)


def _channels(leaf: Leaf, network: NetworkSettings) -> Literal["first", "last"] | None:
    """Where a picture's channels are. A fourth axis comes first, and counts frames."""
    if (leaf.kind == "pixels" or leaf.codes) and len(leaf.shape) == 2:
        return "first" if min(leaf.shape) >= _LEAST_SIDE else None
    if leaf.kind in ("category", "mask") or len(leaf.shape) not in (3, 4):
        return None
    first, middle, last = leaf.shape[-3:]
    channels = network.channels
    if channels == "auto":  # Two equal sides are the picture's. Otherwise the channels are the shorter end.
        channels = "last" if first == middle or (middle != last and last <= first) else "first"
    return channels if min(middle, first if channels == "last" else last) >= _LEAST_SIDE else None
