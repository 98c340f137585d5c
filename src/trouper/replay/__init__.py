"""Storing steps, and sampling them again. None of it needs torch."""
