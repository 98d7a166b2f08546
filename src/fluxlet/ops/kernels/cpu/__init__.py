"""The compiled library of CPU kernels."""
