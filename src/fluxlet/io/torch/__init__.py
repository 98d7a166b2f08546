"""PyTorch's state dicts."""
