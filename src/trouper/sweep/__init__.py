"""Many runs of one job: seeds, grids, a search, or a population."""
