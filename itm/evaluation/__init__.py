"""Compute a split's score matrix, and the retrieval metrics of that matrix."""
