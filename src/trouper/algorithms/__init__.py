"""Learning rules. Only `settings` can be imported without torch."""
