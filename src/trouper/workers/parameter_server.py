"""The parameter server."""

from dataclasses import replace

from trouper.weights import Weights


class ParameterServer:
    """Holds every version that a fragment may still be collected with."""

    def __init__(self, lag: int) -> None:
        self._keep = lag + 1
        self._versions: list[Weights] = []

    def publish(self, weights: Weights) -> Weights:
        """Takes the next version and broadcasts it.

        Every actor is handed the same reference to the result, so Ray copies it to each node once.
        """
        own = replace(weights, data=weights.data.copy())  # a view would pin Ray's object store
        self._versions = [*self._versions, own][-self._keep :]
        return own

    def versions(self) -> list[Weights]:
        """Oldest first."""
        return self._versions

    def close(self) -> None:
        self._versions = []
