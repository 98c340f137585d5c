"""Plain classes that take and return data, wherever they are hosted."""
