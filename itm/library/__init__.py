"""The stores and runs as PyTorch objects, for a training loop of your own."""
