"""The `trouper` command."""
