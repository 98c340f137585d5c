"""Acting in envs: shards, the actors that host them, and evaluation."""
