"""The papers' models, one in each file."""
