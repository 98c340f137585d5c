"""The saved state of one env, as its shard uses it."""

import random
import sys
from typing import Any, NamedTuple

import numpy as np

from trouper.arrays import Array
from trouper.envs.forms import layers
from trouper.envs.state.kinds import builtins_digest, is_generator, kind_of
from trouper.envs.state.loading import Loading
from trouper.envs.state.objects import has_state_dict
from trouper.envs.state.originals import Originals
from trouper.envs.state.saving import Baseline, Walk
from trouper.user_code import is_users


class Saved(NamedTuple):
    data: Array
    unsaved: set[tuple[str, int]]  # the name and the id of each object that may have state, and that can't be read


class StateSaver:
    """Call `mark` after the env's first reset. What is saved later is how the env differs from then."""

    def __init__(self, env: Any, owns_process: bool = False) -> None:
        self._env, self._owns_process = env, owns_process
        self._baseline = Baseline({}, (), owns_process)
        self._loading: Loading | None = None
        self._originals: Originals | None = None

    def mark(self, digests: dict[int, int | None]) -> bool:
        """Says whether the env has a `state_dict` anywhere. Envs that are marked together may share `digests`."""
        roots, generators = {"env": self._env}, _global_generators()
        if self._owns_process:  # Its modules and the global generators then serve no other env.
            roots |= {name: module for name, module in sorted(sys.modules.items()) if _holds_state(name)} | generators
            roots["classes"] = [type(layer) for layer in layers(self._env)]  # which a script may have defined
        foreign = () if self._owns_process else set(map(id, generators.values()))
        self._baseline = Baseline(roots, foreign, self._owns_process)
        Walk(self._baseline, digests)
        return any(has_state_dict(original.get()) for original in self._baseline.originals.values())

    def save(self) -> Saved:
        walk = Walk(self._baseline, {})
        return Saved(walk.packed(), walk.unsaved)

    def expect_changes(self) -> None:
        """Call it straight after `mark`, if the env may change before the next `load`."""
        self._originals = Originals(self._baseline)

    def load(self, data: Array) -> list[str]:
        """Gives the paths of the simulators and connections, which only a reset puts in order."""
        originals, self._originals = self._originals, None
        if originals:
            originals.restore(data)
        self._loading = Loading(self._baseline, data)
        return self._loading.outside

    def lost(self) -> list[str]:
        """What `load` could not restore, and the env has not replaced since."""
        loading, self._loading = self._loading, None
        return loading.lost() if loading else []

    def changes_what_is_shared_with(self, other: "StateSaver") -> bool:
        return any(other._baseline.find(value) for value in Walk(self._baseline, {}).changed.values())

    def used_generators(self) -> dict[str, int | None]:
        """A hash of each of the env's own random generators that has been drawn from, by its path."""
        changed = Walk(self._baseline, {}).changed
        kinds = {path: kind_of(type(value)) for path, value in changed.items() if is_generator(value)}
        return {path: builtins_digest(kind.parts(changed[path])) for path, kind in kinds.items() if kind}


def _holds_state(module: str) -> bool:
    return module != "__main__" and is_users(module)


def _global_generators() -> dict[str, Any]:
    found = {"random": random.random.__self__, "np.random": np.random.random.__self__}  # type: ignore[attr-defined]
    return found | ({"torch": sys.modules["torch"].default_generator} if "torch" in sys.modules else {})
