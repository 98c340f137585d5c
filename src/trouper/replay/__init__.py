"""The replay service's shards, the replay buffer on a device, and `ReplayBuffer`, which docs/parts.md describes."""

from typing import TYPE_CHECKING

from trouper.exports import exported_lazily

if TYPE_CHECKING:
    from trouper.replay.buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]

__getattr__ = exported_lazily(__name__, {"replay.buffer": __all__})
