"""Matching the gradients that a user gives to the Params that an optimiser owns."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import Array

from fluxlet.core import Grads, Param, as_array
from fluxlet.core.model.grads import Lookups, as_stored
from fluxlet.optim.engine.state import working_dtype


def by_position(grads: object, owned: Sequence[tuple[str, Param]]) -> dict[int, Array | Lookups]:
    """Each gradient in `grads`, under the position of its Param in `owned`."""
    if not isinstance(grads, Mapping):
        raise TypeError(
            f"update takes the Grads from fl.gradient, or a mapping from Params to arrays, got "
            f"{type(grads).__name__}; to use the .grad slots, call step()"
        )
    positions: dict[Any, int] = {key: i for i, pair in enumerate(owned) for key in pair}
    stored = isinstance(grads, Grads)
    keys, values = (grads.params, as_stored(grads)) if stored else (grads.keys(), grads.values())  # type: ignore[attr-defined, arg-type]
    gradients: dict[int, Any] = {}
    for key, label, gradient in zip(keys, grads, values, strict=True):
        i = positions.get(key.base if isinstance(key, Param) else key)
        if i is None:
            raise ValueError(
                f"there is a gradient for {label!r}, which the optimiser does not own. It owns the "
                "Params that it was set up with: not those of a copy (fl.gpu, fl.f16 and the like "
                "return one), nor of a layer added since. Set up a new optimiser or Trainer."
            )
        if isinstance(gradient, Lookups):
            gradients[i] = gradient
            continue
        path, param = owned[i]
        view = key if isinstance(key, Param) else param
        if not isinstance(gradient, jax.Array):
            gradient = as_array(gradient, working_dtype(param))
        if gradient.shape != view.shape:
            raise ValueError(
                f"the gradient for {path or 'the Param'} must have the shape {view.shape}, "
                f"got {gradient.shape}"
            )
        gradient = gradient if view is param else gradient.T
        gradients[i] = gradients[i] + gradient if i in gradients else gradient
    return dict(sorted(gradients.items()))
