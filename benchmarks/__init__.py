"""Benchmarks against PyTorch and Flax. Run each with `python -m benchmarks.<name>`."""
