"""Random streams that follow from the job alone, whichever process draws from them."""

import hashlib
import random
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import numpy as np

from trouper.arrays import State


def derive_seed(seed: int, *key: str | int) -> int:
    """A 63-bit seed for one purpose, such as ("actions", shard, fragment)."""
    text = "/".join(map(str, (seed, *key)))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little") >> 1


def stream(seed: int, *key: str | int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(derive_seed(seed, *key)))


class GlobalGenerators:
    """Private states for `random`, `np.random` and torch, for user code that draws from them.

    torch takes part once something else has imported it, so that an actor whose env doesn't never loads it.
    """

    def __init__(self, seed: int, *key: str | int) -> None:
        self._seed = derive_seed(seed, "globals", *key)
        self._states: dict[str, Any] = {
            "python": random.Random(self._seed).getstate(),
            "numpy": np.random.RandomState(self._seed % 2**32).get_state(),
        }

    @contextmanager
    def active(self) -> Iterator[None]:
        """Makes these states the process's own, and puts the others back afterwards."""
        outside = _read()
        _write(self._states, self._seed)
        hook = _TorchImportHook(self._states.get("torch"), self._seed)
        sys.meta_path.insert(0, hook)
        try:
            yield
        finally:
            sys.meta_path.remove(hook)
            self._states = self._states | _read()
            _write(outside, secrets.randbits(63))

    def state(self) -> State:
        _, words, gauss = self._states["python"]
        return {
            **self._states,
            "python": [np.array(words, np.uint32), gauss],
            "numpy": list(self._states["numpy"]),
        }

    def load(self, state: State) -> None:
        words, gauss = state["python"]
        python = (random.Random.VERSION, tuple(words.tolist()), gauss)
        self._states = {**state, "python": python, "numpy": tuple(state["numpy"])}


@contextmanager
def keeping_global_generators() -> Iterator[None]:
    """Puts the states of the global generators back afterwards."""
    states = _read()
    try:
        yield
    finally:
        _write(states, secrets.randbits(63))


@contextmanager
def seeded_global_generators(seed: int) -> Iterator[None]:
    """A quicker `GlobalGenerators`, for a block whose draws need not go on in a later one."""
    with keeping_global_generators():
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed)
        yield


def _read() -> dict[str, Any]:
    states: dict[str, Any] = {"python": random.getstate(), "numpy": np.random.get_state()}
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().numpy()
    return states


def _write(states: dict[str, Any], torch_seed: int) -> None:
    """`torch_seed` stands in where the states were made before torch was imported."""
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    if torch := sys.modules.get("torch"):
        if states.get("torch") is None:
            torch.default_generator.manual_seed(torch_seed)
        else:
            torch.set_rng_state(torch.tensor(states["torch"]))


class _TorchImportHook:
    """Lets user code that is the first to import torch draw what it would have, had torch been loaded."""

    def __init__(self, state: Any, seed: int) -> None:
        self._state, self._seed = state, seed

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_seed(module: ModuleType) -> None:
                states = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": self._state}
                execute(module)
                _write(states, self._seed)

            spec.loader.exec_module = execute_and_seed  # type: ignore[method-assign]
        return spec


def differing(first: State, second: State) -> set[str]:
    """The generators that are in both of two `GlobalGenerators.state()`s and differ between them."""

    def same(a: Any, b: Any) -> bool:
        return all(map(np.array_equal, a, b)) if isinstance(a, list) else bool(np.array_equal(a, b))

    return {name for name in first.keys() & second.keys() if not same(first[name], second[name])}
