"""How a plain model is run fast: in blocks, on threads and processes, and compiled. No model imports this package."""
