"""What every export traces: a model in test mode, on a batch of any size."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax

from fluxlet.core import as_array, eagerly, mode
from fluxlet.core.arrays import x64_if
from fluxlet.core.handles.frames import Frame
from fluxlet.io.export.free_sizes import explaining_free_sizes


def with_fixed_weights(model: Callable[..., Any]) -> Callable[..., Any]:
    """`model` in test mode, as a pure function that JAX can trace."""

    def forward(*inputs: Any) -> Any:
        # A frame outside JAX's trace reads the weights as constants, and catches any write.
        with eagerly():
            frame = Frame()
        with mode(False), explaining_free_sizes():
            outputs = frame.run(model, *inputs)
        if frame.written:
            raise ValueError(
                "An exported model cannot draw random numbers or change its state, but this one "
                f"changes {', '.join(map(repr, frame.written))}. If layers are pinned to train "
                "mode, call fl.testmode(model) first."
            )
        return outputs

    return forward


def keeping_width(inputs: Any) -> AbstractContextManager[None]:
    """A block in which JAX does not narrow those of `inputs` that have 64 bits."""
    kinds = jax.tree.leaves(inputs)
    return x64_if(any(x.dtype != jax.dtypes.canonicalize_dtype(x.dtype) for x in kinds))


def with_any_batch(example: tuple[Any, ...], usage: str) -> tuple[Any, ...]:
    """The shapes and dtypes of `example`, with a symbol in place of the batch size."""
    given, structure = jax.tree.flatten(example)
    if not given:
        raise TypeError(f"An export needs an example of the model's input: {usage}.")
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
