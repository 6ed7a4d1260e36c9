"""File system operations: atomic writes, locks, directory walks and checks of output paths."""
