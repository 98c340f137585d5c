"""Envs with several agents."""
