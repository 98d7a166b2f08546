"""Max and mean pooling over one to three spatial axes of `(N, *spatial, C)`."""

from typing import Any

import jax

from fluxlet.ops.dtypes import as_float
from fluxlet.ops.kernels import pooling as native
from fluxlet.ops.windows import Padding, Sizes, Window


def max_pool(
    x: Any, window: Sizes, *, stride: Sizes | None = None, padding: Padding = 0
) -> jax.Array:
    """The maximum of each window; `stride` defaults to `window`.

    Padding never wins, a NaN always does, and the first of equal maxima gets the gradient.

    >>> ops.max_pool(np.arange(6.0).reshape(1, 6, 1), (2,)).ravel().tolist()
    [1.0, 3.0, 5.0]
    """
    x = as_float(x)
    return native.max_pool(x, window=_window(x, window, stride, padding))[0]


def mean_pool(
    x: Any,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    count_include_pad: bool = True,
) -> jax.Array:
    """The mean of each window. Padding counts as zeros, unless `count_include_pad` is False."""
    x = as_float(x)
    checked = _window(x, window, stride, padding)
    return native.mean_pool(x, window=checked, count_padding=bool(count_include_pad))[0]


def max_pool_grad(
    dy: Any, x: Any, window: Sizes, *, stride: Sizes | None = None, padding: Padding = 0
) -> jax.Array:
    """The gradient of `sum(dy * max_pool(x, window))` for `x`."""
    x = as_float(x)
    checked = _window(x, window, stride, padding)
    return native.max_pool_gradient(_cotangent(dy, x, checked), x, window=checked)[0]


def mean_pool_grad(
    dy: Any,
    x: Any,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    count_include_pad: bool = True,
) -> jax.Array:
    """The gradient of `sum(dy * mean_pool(x, window))` for `x`."""
    x = as_float(x)
    checked = _window(x, window, stride, padding)
    dy = _cotangent(dy, x, checked)
    return native.mean_pool_gradient(dy, window=checked, count_padding=bool(count_include_pad))[0]


def _window(x: jax.Array, size: Sizes, stride: Sizes | None, padding: Padding) -> Window:
    rank = len(size) if isinstance(size, tuple | list) else x.ndim - 2
    if x.ndim != rank + 2 or not 1 <= rank <= 3:
        raise ValueError(
            "pooling expects an input of shape (N, *spatial, C) and a window with one size for "
            f"each of 1 to 3 spatial axes, but got shape {x.shape} and window {size}"
        )
    window = Window.over(x.shape[1:-1], size, size if stride is None else stride, 1, padding)
    if any(max(a.before, a.after) >= a.kernel or a.input == 0 for a in window.axes):
        raise ValueError(
            f"with padding {window.padding}, a window of {size} would hold nothing but padding"
        )
    return window


def _cotangent(dy: Any, x: jax.Array, window: Window) -> jax.Array:
    dy, expected = as_float(dy), (x.shape[0], *window.each("output"), x.shape[-1])
    if dy.shape != expected:
        raise ValueError(f"expected dy to have the pooled shape {expected}, but got {dy.shape}")
    return dy.astype(x.dtype)
