"""Running a function on the CPU's kernels, and on their portable definitions."""

import jax

# An exported program calls nothing outside XLA.
WAYS = {"native": jax.jit, "portable": lambda f: jax.export.export(jax.jit(f))}


def run(way, f, *args):
    compiled = WAYS[way](f)
    return compiled(*args) if way == "native" else compiled(*args).call(*args)
