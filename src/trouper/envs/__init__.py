"""Users' environments, behind one batched and restorable interface."""
