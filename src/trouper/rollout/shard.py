"""What an actor asks of a shard."""

from collections.abc import Sequence
from typing import Any, Protocol

from trouper.arrays import State
from trouper.envs.calls import EnvCall
from trouper.experience import Fragment, Play


class Shard(Protocol):
    """A fixed group of envs with its own random streams, wherever it is hosted."""

    inexact: str  # why it may differ from the shard whose snapshot it was rebuilt from, if it may

    @property
    def fragments(self) -> int:
        """How many it has collected."""

    def collect(self, policy: Any, /) -> Fragment | Play:
        """Steps its envs with an `ActingPolicy`, or with a `PolicyCache` if they have several agents."""

    @property
    def copies(self) -> Sequence[Any]:
        """The envs whose methods a callback can call."""

    def call(self, call: EnvCall) -> None:
        """Makes a callback's call on each of those, before the next fragment."""

    def snapshot(self) -> State:
        """Gives enough to rebuild it in another process. Later steps don't change that."""

    def why_inexact(self) -> str:
        """Gives the reason why a rebuild from a snapshot would be inexact, if that is known without trying one."""

    def close(self) -> None: ...
