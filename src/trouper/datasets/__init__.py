"""Recorded episodes, in Minari's format."""
