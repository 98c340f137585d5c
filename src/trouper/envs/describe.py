"""From Gymnasium's spaces to ours."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces as gym

from trouper.errors import JobError
from trouper.spaces import MASK, Choices, Leaf, Mismatch, Ranges, Spaces

MASK_KEY = "action_mask"


def describe(observation_space: Any, action_space: Any, first_info: Mapping[str, Any]) -> Spaces:
    action = _action(action_space)
    leaves = list(_leaves(observation_space, ()))
    if not any(leaf.size for leaf in leaves):
        raise Mismatch("its observation space is empty")
    if len({leaf.name for leaf in leaves}) < len(leaves):
        raise Mismatch("two of its observation keys read the same when joined by dots; rename one")
    in_observation = any(leaf.path == (MASK_KEY,) for leaf in leaves)
    if isinstance(action, Choices) and (in_observation or MASK_KEY in first_info):
        # The mask is an input too only where there is nothing else to see.
        leaves = [leaf for leaf in leaves if leaf.path != (MASK_KEY,)] or leaves
        leaves.append(
            Leaf(
                name=MASK, path=(MASK_KEY,), kind="mask", shape=(action.size,), dtype="bool", in_info=not in_observation
            )
        )
    return Spaces(leaves=tuple(leaf for leaf in leaves if leaf.size), action=action)


def narrowed(spaces: Spaces, low: Any, high: Any) -> Spaces:
    """Applies `env.action_bounds`. The env's own bounds still hold."""
    action, key = spaces.action, ("env", "action_bounds")
    if isinstance(action, Choices):
        raise JobError("env.action_bounds is for Box actions, and this env's are Discrete; remove it", key)
    try:
        low, high = (np.broadcast_to(bound, action.shape).ravel() for bound in (low, high))
    except ValueError:
        raise JobError(f"env.action_bounds needs single numbers, or lists of shape {action.shape}", key) from None
    own_low, own_high = action.limits
    low, high = np.maximum(low, own_low), np.minimum(high, own_high)
    if (empty := (low >= high) & (own_low < own_high) | (low > high)).any():
        i = empty.argmax()
        raise JobError(f"env.action_bounds leaves out dimension {i}'s range, {own_low[i]:g} to {own_high[i]:g}", key)
    return Spaces(leaves=spaces.leaves, action=Ranges(shape=action.shape, dtype=action.dtype, low=low, high=high))


def _leaves(space: Any, path: tuple[str | int, ...]) -> Iterator[Leaf]:
    if isinstance(space, gym.Dict | gym.Tuple):
        for key, part in space.items() if isinstance(space, gym.Dict) else enumerate(space):
            yield from _leaves(part, (*path, key))
        return
    details: dict[str, Any]
    if isinstance(space, gym.Box):
        pixels = space.dtype == np.uint8 and len(space.shape) >= 2 and (space.high == 255).all()
        details = {"kind": "pixels" if pixels else "binary" if space.dtype == np.bool_ else "real"}
    elif isinstance(space, gym.MultiBinary):
        details = {"kind": "binary"}
    elif isinstance(space, gym.Discrete | gym.MultiDiscrete):
        sizes = space.n if isinstance(space, gym.Discrete) else space.nvec
        details = {"kind": "category", "sizes": np.ravel(sizes).tolist(), "starts": np.ravel(space.start).tolist()}
    else:
        raise Mismatch(
            f"its observation space holds {space!r:.80}; use Box, Discrete, MultiDiscrete or MultiBinary, "
            "or a Dict or Tuple of those"
        )
    dtype = "float64" if space.dtype == np.longdouble else str(space.dtype)
    name = ".".join(map(str, ("obs", *path)))
    yield Leaf(name=name, path=path, shape=space.shape or (), dtype=dtype, **details)


def _action(space: Any) -> Choices | Ranges:
    if isinstance(space, gym.Discrete):
        return Choices(size=int(space.n), start=int(space.start), dtype=str(space.dtype))
    if isinstance(space, gym.Box) and space.low.size:
        low, high = (
            tuple(float(bound) if np.isfinite(bound) else None for bound in bounds.flat)
            for bounds in (space.low, space.high)
        )
        return Ranges(shape=space.shape, dtype=str(space.dtype), low=low, high=high)
    raise Mismatch(f"its action space is {space!r:.80}; use Discrete or Box")
