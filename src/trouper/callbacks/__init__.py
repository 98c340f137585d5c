"""Callbacks that come with Trouper, and the `Run` that every callback is given."""

from trouper.callbacks.curriculum import Curriculum
from trouper.callbacks.plateau import StopOnPlateau
from trouper.callbacks.run import Run

__all__ = ["Curriculum", "Run", "StopOnPlateau"]
