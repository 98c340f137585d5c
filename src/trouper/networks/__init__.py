"""Policies and critics: in torch to learn, and for a plain MLP, without it to act."""
