"""Central inference, as in SEED RL: actors only step envs, and one server runs the policy for them all."""
