"""The experiments behind `docs/results.md`, and the page itself."""
