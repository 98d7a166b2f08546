"""Affine maps of the last axis."""

from collections.abc import Sequence
from typing import Any

import jax

from fluxlet._checks import checked_size
from fluxlet.core import as_array
from fluxlet.core.types import ArrayLike
from fluxlet.nn._arguments import as_shape, check_last_axes, checked_activation, checked_features
from fluxlet.nn._layer import Bias, Init, InputSize, Weighted, activated
from fluxlet.nn.init import glorot_uniform, ones
from fluxlet.nn.quantized_weight import affine
from fluxlet.ops.activations import Activation
from fluxlet.ops.dense import dense
from fluxlet.ops.dtypes import repeated_over


class Dense(Weighted):
    """`activation(x @ weight + bias)`: `(..., in_features)` to `(..., out_features)`.

    Args:
        in_features: The size of the input's last axis, or `...` for `fl.autosize`.
        out_features: The size of the output's last axis.
        activation: Any function of an array.
        bias: Whether to have one, which starts at 0; or its initial array; or a `Param` to share.
        init: The weight's initialiser or initial array, or a `Param` to share: `(in, out)`.

    Examples:
        >>> encoder = nn.Dense(8, 2, ops.relu)
        >>> decoder = nn.Dense(2, 8, init=encoder.weight.T)
        >>> decoder(encoder(np.ones((5, 8)))).shape, len(fl.params(encoder, decoder))
        ((5, 8), 3)
    """

    def __init__(
        self,
        in_features: InputSize,
        out_features: int,
        activation: Activation | None = None,
        *,
        bias: Bias = True,
        init: Init = glorot_uniform,
    ) -> None:
        self.in_features = checked_size(self, "in_features", in_features, inferable=True)
        self.out_features = checked_size(self, "out_features", out_features)
        self.activation = checked_activation(self, activation)
        self._build_or_wait(self.in_features, init=init, bias=bias)

    def _build(self, in_features: int, init: Init, bias: Bias) -> None:
        self.in_features = in_features
        self._create(init, (in_features, self.out_features), bias, (self.out_features,))

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = self._input(x)
        check_last_axes(x, self.weight.shape[:1])
        return affine(x, self.weight, self.bias, self.activation)


class Bilinear(Weighted):
    """`activation(sum(x[i] * y[j] * weight[i, j, k]) + bias[k])`, with `Dense`'s options.

    Call it on `x` and `y`, on the pair `(x, y)`, or on `x` alone, which then serves as both.
    """

    def __init__(
        self,
        in1_features: InputSize,
        in2_features: InputSize,
        out_features: int,
        activation: Activation | None = None,
        *,
        bias: Bias = True,
        init: Init = glorot_uniform,
    ) -> None:
        self.in1_features = checked_size(self, "in1_features", in1_features, inferable=True)
        self.in2_features = checked_size(self, "in2_features", in2_features, inferable=True)
        self.out_features = checked_size(self, "out_features", out_features)
        self.activation = checked_activation(self, activation)
        self._build_or_wait(self.in1_features, self.in2_features, init=init, bias=bias)

    def _build(self, first: int, second: int, init: Init, bias: Bias) -> None:
        self.in1_features, self.in2_features = first, second
        self._create(init, (first, second, self.out_features), bias, (self.out_features,))

    def _size_from(self, x: Any, y: Any = None, *others: Any, **_: Any) -> None:
        self._build_for(*_pair(x, y))

    def __call__(self, x: ArrayLike, y: ArrayLike | None = None) -> jax.Array:
        x, y = map(self._input, _pair(x, y))
        first, second, out = self.weight.shape
        check_last_axes(x, (first,))
        check_last_axes(y, (second,))
        if x.shape[:-1] != y.shape[:-1]:
            raise ValueError(f"Expected equal leading axes; got {x.shape} and {y.shape}.")
        forms = dense(x, as_array(self.weight).reshape(first, second * out)).reshape(*y.shape, out)
        products = (forms * repeated_over(y[..., None], forms)).sum(-2)
        return activated(products, self.bias, self.activation)


def _pair(x: Any, y: Any) -> tuple[Any, ...]:
    if y is not None:
        return x, y
    return x if isinstance(x, tuple) else (x, x)


class Scale(Weighted):
    """`activation(x * weight + bias)`, entry by entry. `size` is the last axis's, or a shape."""

    def __init__(
        self,
        size: InputSize | Sequence[int],
        activation: Activation | None = None,
        *,
        bias: Bias = True,
        init: Init = ones,
    ) -> None:
        self.size = checked_features(self, size)
        self.activation = checked_activation(self, activation)
        self._build_or_wait(self.size, init=init, bias=bias)

    def _build(self, size: Any, init: Init, bias: Bias) -> None:
        self.size = size
        self._create(init, as_shape(size), bias, as_shape(size))

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = self._input(x)
        check_last_axes(x, self.weight.shape)
        scaled = x * repeated_over(as_array(self.weight), x)
        return activated(scaled, self.bias, self.activation)
