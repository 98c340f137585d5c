"""Where tensors live, and how they travel. Only `settings` and `opening` can be imported without torch."""
