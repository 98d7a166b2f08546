"""A model as a StableHLO program that runs without Fluxlet."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from fluxlet.core import as_array, eagerly, mode
from fluxlet.core.arrays import x64_if
from fluxlet.core.handles.frames import Frame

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

    def forward(*inputs: Any) -> Any:
        # A frame outside JAX's trace reads the weights as constants, and catches any write.
        with eagerly():
            frame = Frame()
        with mode(False):
            outputs = frame.run(model, *inputs)
        if frame.written:
            raise ValueError(
                "An exported model cannot draw random numbers or change its state, but this one "
                f"changes {', '.join(map(repr, frame.written))}. If layers are pinned to train "
                "mode, call fl.testmode(model) first."
            )
        return outputs

    inputs = _with_any_batch(example)
    wide = any(x.dtype != jax.dtypes.canonicalize_dtype(x.dtype) for x in jax.tree.leaves(inputs))
    with x64_if(wide):  # Or JAX would narrow such inputs.
        return jax.export.export(jax.jit(forward), platforms=platforms)(*inputs)


def _with_any_batch(example: tuple[Any, ...]) -> tuple[Any, ...]:
    """The shapes and dtypes of `example`, with a symbol in place of the batch size."""
    given, structure = jax.tree.flatten(example)
    if not given:
        raise TypeError("export needs an example of the model's input: fl.export(model, x).")
    leaves = [x if isinstance(x, jax.ShapeDtypeStruct) else as_array(x) for x in given]
    size = next((x.shape[:1] for x in leaves if isinstance(x, jax.Array) and x.ndim), None)
    batch = _batch_symbol(leaves)

    def described(x: Any) -> jax.ShapeDtypeStruct:
        if isinstance(x, jax.ShapeDtypeStruct):
            return x
        shape = (batch, *x.shape[1:]) if x.shape[:1] == size else x.shape
        return jax.ShapeDtypeStruct(shape, x.dtype)

    return jax.tree.unflatten(structure, map(described, leaves))


def _batch_symbol(leaves: list[Any]) -> Any:
    """JAX lets symbols meet only if they share a scope, so we join that of the caller's."""
    scopes = (n.scope for x in leaves for n in x.shape if jax.export.is_symbolic_dim(n))
    return jax.export.symbolic_shape("batch", scope=next(scopes, None))[0]
