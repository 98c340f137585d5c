"""Machine code that speeds up networks and updates on a CPU. No algorithm imports it."""
