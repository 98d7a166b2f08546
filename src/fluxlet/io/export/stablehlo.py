"""A model as a StableHLO program that runs without Fluxlet."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from fluxlet.io.export.free_sizes import doubtful_comparisons, warn_of
from fluxlet.io.export.tracing import keeping_width, with_any_batch, with_fixed_weights

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def export(
    model: Callable[..., Any], *example: Any, platforms: Sequence[str] = _PLATFORMS
) -> jax.export.Exported:
    """`model` in test mode as portable StableHLO, with its present weights and any batch size.

    The result has `.call(*inputs)`, `.mlir_module()` and `.serialize()`, whose bytes
    `jax.export.deserialize` reads in a process that does not have Fluxlet.

    Args:
        model: A model, or a function that calls one.
        *example: Arrays, or tuples and dicts of them, with the shapes and dtypes of the inputs.
            The first axis of the first array is the batch, as is each other first axis of that
            length. A `jax.ShapeDtypeStruct` is taken as it stands, symbolic sizes included.
        platforms: Where the program may run.

    Raises:
        ValueError: The model draws random numbers or changes its state, which a program of fixed
            weights cannot do.

    ```pycon
    >>> exported = fl.export(nn.Dense(3, 2), np.ones((1, 3)))
    >>> exported.call(np.ones((50, 3), np.float32)).shape
    (50, 2)

    ```
    """
    if not callable(model):
        raise TypeError(f"export takes the model first, then inputs; got {type(model).__name__}.")
    if isinstance(platforms, str) or not platforms or not set(platforms) <= set(_PLATFORMS):
        raise ValueError(f"platforms must be a list of some of {_PLATFORMS}; got {platforms!r}.")
    inputs = with_any_batch(example, "fl.export(model, x)")
    with keeping_width(inputs), doubtful_comparisons() as comparisons:
        result = jax.export.export(jax.jit(with_fixed_weights(model)), platforms=platforms)(*inputs)
    warn_of(comparisons)
    return result
