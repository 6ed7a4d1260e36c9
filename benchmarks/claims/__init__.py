"""Experiments that test the claims of the DMRSN paper. Their metrics are saved in `metrics/`."""
