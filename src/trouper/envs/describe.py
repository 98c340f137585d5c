"""From Gymnasium's spaces to ours."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces as gym

from trouper.actions import Action, Choices, Group, MultiChoices, Path, Ranges, describe_kind
from trouper.agents import STATE
from trouper.envs.settings import EnvSettings
from trouper.errors import JobError
from trouper.spaces import MASK_KEY, MOST_ONE_HOT, Leaf, Mismatch, Spaces, mask_leaf


def describe(observation_space: Any, action_space: Any, masked: bool) -> Spaces:
    """`masked` says whether masks may come from outside the observation."""
    action = _action(action_space)
    leaves = list(_leaves(observation_space, ()))
    if not any(leaf.size for leaf in leaves):
        if text_keys(observation_space):
            raise Mismatch("its observations are only text, which no network takes; encode it as numbers in a wrapper")
        raise Mismatch("its observation space is empty")
    if len({leaf.name for leaf in leaves}) < len(leaves):
        raise Mismatch("two of its observation keys read the same when joined by dots; rename one")
    in_observation = any(leaf.path[:1] == (MASK_KEY,) for leaf in leaves)
    if action.sizes and (in_observation or masked):
        # The mask is an input too only where there is nothing else to see.
        leaves = [leaf for leaf in leaves if leaf.path[:1] != (MASK_KEY,) and leaf.size] or leaves
        leaves.append(mask_leaf(action, (MASK_KEY,), in_info=not in_observation))
    return Spaces(leaves=tuple(leaf for leaf in leaves if leaf.size), action=action)


def text_keys(space: Any, path: Path = ()) -> list[str]:
    """The parts of a Dict or Tuple observation that are text, and so are left out."""
    if not isinstance(space, gym.Dict | gym.Tuple):
        return [".".join(map(str, path))] if path and _is_text(space) else []
    return [name for key, part in _parts(space) for name in text_keys(part, (*path, key))]


def describe_state(space: Any) -> tuple[Leaf, ...]:
    named = (leaf.model_dump() | {"name": STATE + leaf.name.removeprefix("obs")} for leaf in _leaves(space, ()))
    return tuple(Leaf(**fields) for fields in named)


def limited(spaces: Spaces, settings: EnvSettings) -> Spaces:
    """Applies `env.max_entities`, `env.action_bounds` and `env.action_clip`. The env's own bounds still hold."""
    if sequence := next((leaf for leaf in spaces.leaves if leaf.element), None):
        if not (most := settings.max_entities):
            message = f"{sequence.label} is a Sequence; give the most entities that it holds, as in env.max_entities=16"
            raise JobError(message, ("env",))
        leaves = (leaf.changed(shape=(most, leaf.shape[1])) if leaf.element else leaf for leaf in spaces.leaves)
        spaces = spaces.with_leaves(leaves)
    if not (settings.action_bounds or settings.action_clip):
        return spaces
    action, name = spaces.action, "action_bounds" if settings.action_bounds else "action_clip"
    if not isinstance(action, Ranges):
        message = f"env.{name} is for Box actions, and this env's are {describe_kind(action)}; remove it"
        raise JobError(message, ("env", name))
    action = _narrowed(action, *settings.action_bounds) if settings.action_bounds else action
    return Spaces(leaves=spaces.leaves, action=Ranges(**action.model_dump() | {"clip": settings.action_clip}))


def _narrowed(action: Ranges, low: Any, high: Any) -> Ranges:
    key = ("env", "action_bounds")
    try:
        low, high = (np.broadcast_to(bound, action.shape).ravel() for bound in (low, high))
    except ValueError:
        raise JobError(f"env.action_bounds needs single numbers, or lists of shape {action.shape}", key) from None
    own_low, own_high = action.limits
    low, high = np.maximum(low, own_low), np.minimum(high, own_high)
    if (empty := (low >= high) & (own_low < own_high) | (low > high)).any():
        i = empty.argmax()
        raise JobError(f"env.action_bounds leaves out dimension {i}'s range, {own_low[i]:g} to {own_high[i]:g}", key)
    return Ranges(shape=action.shape, dtype=action.dtype, low=low, high=high)


def _parts(space: Any) -> list[tuple[Any, Any]]:
    return list(space.items() if isinstance(space, gym.Dict) else enumerate(space))


def _is_text(space: Any) -> bool:
    """MiniGrid's missions have a space of their own, whose dtype is str."""
    return getattr(getattr(space, "dtype", None), "kind", "") in ("U", "S")


def _leaves(space: Any, path: Path) -> Iterator[Leaf]:
    if isinstance(space, gym.Dict | gym.Tuple):
        for key, part in _parts(space):
            yield from () if _is_text(part) else _leaves(part, (*path, key))
        return
    if isinstance(space, gym.Sequence):
        yield _sequence(space, path)
        return
    details: dict[str, Any]
    if isinstance(space, gym.Box):
        real = {"kind": "real", "keeps_flags": True, "shared_axes": _even_axes(space)}
        details = {"kind": "binary"} if space.dtype == np.bool_ else real
        if scale := _pixel_scale(space):
            details = {"kind": "pixels", "scale": scale}
    elif isinstance(space, gym.MultiBinary):
        details = {"kind": "binary"}
    elif isinstance(space, gym.Discrete | gym.MultiDiscrete):
        sizes = space.n if isinstance(space, gym.Discrete) else space.nvec
        details = {"kind": "category", "sizes": np.ravel(sizes).tolist(), "starts": np.ravel(space.start).tolist()}
        details["embedded"] = bool(np.max(sizes, initial=0) > MOST_ONE_HOT)
    else:
        raise Mismatch(
            f"its observation space holds {space!r:.80}; use gymnasium.spaces' Box, Discrete, MultiDiscrete or "
            "MultiBinary, or a Dict, Tuple or Sequence of those"
        )
    dtype = "float64" if space.dtype == np.longdouble else str(space.dtype)
    name = ".".join(map(str, ("obs", *path)))
    yield Leaf(name=name, path=path, shape=space.shape or (), dtype=dtype, **details)


def _sequence(space: gym.Sequence, path: Path) -> Leaf:
    """It has one row until `limited` gives it the job's number."""
    element = tuple(_leaves(space.feature_space, ()))
    if not element or any(leaf.element for leaf in element):
        raise Mismatch("the entities of a Sequence must hold numbers, and no further Sequence")
    shape, name = (1, 1 + sum(leaf.features for leaf in element)), ".".join(map(str, ("obs", *path)))
    details: dict[str, Any] = {"element": element, "stacked": space.stack, "keeps_flags": True}
    return Leaf(name=name, path=path, kind="real", shape=shape, dtype="float32", **details)


def as_codes(leaf: Leaf) -> Leaf:
    """For what is declared as a picture from 0 to 255, and turns out to be a grid of small integers."""
    return leaf.changed(kind="real", scale=1, codes=True, keeps_flags=True, shared_axes=range(len(leaf.shape)))


def _even_axes(space: gym.Box) -> tuple[int, ...]:
    """Those along which the bounds stay the same, so that the elements may be of one kind."""
    axes = range(len(space.shape)) if space.low.size else ()
    return tuple(a for a in axes if all((bound == bound.take([0], a)).all() for bound in (space.low, space.high)))


def _pixel_scale(space: gym.Box) -> float:
    """0 for a Box that doesn't look like a picture's, whose values are standardised instead."""
    if space.dtype == np.bool_ or len(space.shape) < (2 if space.dtype == np.uint8 else 3) or not space.low.size:
        return 0
    bounds = {
        (float(low), float(high))
        for low, high in ((space.low.min(), space.high.min()), (space.low.max(), space.high.max()))
    }
    return bounds.pop()[1] if bounds in ({(0, 255)}, {(0, 1)}, {(-1, 1)}) else 0


def _action(space: Any) -> Action:
    if isinstance(space, gym.Discrete):
        return Choices(size=int(space.n), start=int(space.start), dtype=str(space.dtype))
    if isinstance(space, gym.MultiDiscrete | gym.MultiBinary) and all(space.shape):
        options = (space.nvec, space.start) if isinstance(space, gym.MultiDiscrete) else (2, 0)
        sizes, starts = (np.broadcast_to(each, space.shape).ravel().tolist() for each in options)
        return MultiChoices(shape=space.shape, sizes=sizes, starts=starts, dtype=str(space.dtype))
    if isinstance(space, gym.Box) and space.low.size:
        low, high = (
            tuple(float(bound) if np.isfinite(bound) else None for bound in bounds.flat)
            for bounds in (space.low, space.high)
        )
        return Ranges(shape=space.shape, dtype=str(space.dtype), low=low, high=high)
    if isinstance(space, gym.Dict) and len(space):
        return Group(keys=tuple(space.keys()), members=tuple(map(_action, space.values())))
    if isinstance(space, gym.Tuple) and len(space):
        return Group(keys=None, members=tuple(map(_action, space.spaces)))
    raise Mismatch(
        f"its action space holds {space!r:.80}; use Box, Discrete, MultiDiscrete or MultiBinary, "
        "or a Dict or Tuple of those"
    )
