"""Who collects, who learns, and when weights move."""
