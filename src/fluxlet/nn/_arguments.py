"""Checks of what layers are built from and called on."""

import math
from typing import Any

import jax

from fluxlet._checks import checked_callable, checked_size


def checked_window(layer: object, name: str, sizes: Any) -> tuple[int, ...]:
    """`sizes` as a tuple of one to three positive ints."""
    kind = type(layer).__name__
    if not isinstance(sizes, tuple | list):
        raise TypeError(
            f"{kind} expects {name} first, as a tuple with one size for each spatial axis, such "
            f"as (3, 3) for images or (3,) for signals; got {sizes!r}."
        )
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"{kind} expects a {name} of one to three axes; got {sizes}.")
    return tuple(checked_size(layer, f"each size in {name}", size) for size in sizes)


def checked_features(layer: object, size: Any) -> Any:
    """The size of an input's last axis, or a tuple for its last few, or `...`."""
    if isinstance(size, tuple | list) and size:
        return tuple(checked_size(layer, "each size", part) for part in size)
    return checked_size(layer, "size", size, inferable=True)


def as_shape(size: int | tuple[int, ...]) -> tuple[int, ...]:
    return size if isinstance(size, tuple) else (size,)


def checked_activation(layer: object, activation: Any) -> Any:
    return None if activation is None else checked_callable(layer, "activation", activation)


def check_last_axes(x: jax.Array, sizes: tuple[int, ...], leading: str = "...") -> None:
    """Raises unless the shape of `x` ends in `sizes`."""
    if x.shape[-len(sizes) :] == sizes:
        return
    if x.ndim > 2 and x.shape[1 : 1 + len(sizes)] == sizes:
        repair = "It looks channels-first: use jnp.moveaxis(x, 1, -1)."
    elif x.ndim > 2 and (math.prod(x.shape[1:]),) == sizes:
        repair = "Put nn.flatten before this layer."
    else:
        repair = "Change the layer's input size, or write it as ... and use fl.autosize."
    expected = ", ".join(map(str, (leading, *sizes)))
    raise ValueError(f"Expected an input of shape ({expected}); got {x.shape}. {repair}")


def spatial_input(x: jax.Array, rank: int | None = None, channels: int | None = None) -> jax.Array:
    """`x`, if it is `(N, *spatial, C)` with that many spatial axes and channels."""
    axes = {None: "N, *spatial", 1: "N, L", 2: "N, H, W", 3: "N, D, H, W"}[rank]
    if x.ndim < 3 if rank is None else x.ndim != rank + 2:
        repair = ""
        if x.ndim == (rank or 1) + 1:
            repair = " Add a batch axis with x[None], or a channel axis with x[..., None]."
        raise ValueError(
            f"Expected an input of shape ({axes}, {channels or 'C'}); got {x.shape}.{repair}"
        )
    if channels is not None:
        check_last_axes(x, (channels,), axes)
    return x
