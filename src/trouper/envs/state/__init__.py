"""Saving and restoring what an env keeps from one episode to the next."""
