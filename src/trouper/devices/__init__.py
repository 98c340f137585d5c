"""Where tensors live, and how they travel. Only `settings` can be imported without torch."""
