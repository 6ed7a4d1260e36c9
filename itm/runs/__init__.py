"""A run on disk, and a run or a store as an encoder and scorer."""
