"""Who plays whom in self-play, and how each has fared. None of it needs torch."""
