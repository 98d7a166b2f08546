"""The CPU kernels as JAX operations: the only package that knows the FFI and JAX's primitives."""
