"""The trainer, its batches, recipes and logs, and the fitting of a score's weights."""
