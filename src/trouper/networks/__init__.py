"""Policies and critics: in torch to learn, and in NumPy to act."""
