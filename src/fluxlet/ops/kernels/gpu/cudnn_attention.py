"""cuDNN's fused attention, for programs that are being lowered for an NVIDIA GPU."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

Array = jax.Array


def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    bias: Array | None,
    seeds: Array | None,
    *,
    causal: bool,
) -> tuple[Array, Callable[[Array], Sequence[Array]]] | None:
    """The output and its pull-back to `q`, `k` and `v`; or None where cuDNN cannot give ours.

    cuDNN does not give zeros for a query that a mask or a bias leaves no key, draws its own
    dropout, and aligns causality to the first key. Both passes make the same forward call, which
    lets XLA merge them.
    """
    if any(x is not None for x in (mask, bias, seeds)) or (causal and q.shape[1] != k.shape[1]):
        return None
    if q.dtype not in (jnp.float16, jnp.bfloat16) or k.shape != v.shape or 0 in (q.size, k.size):
        return None
    if not _gpus_have_fused_attention():
        return None

    def fused(q: Array, k: Array, v: Array) -> Array:
        return jax.nn.dot_product_attention(q, k, v, is_causal=causal, implementation="cudnn")

    try:
        return jax.vjp(fused, q, k, v)
    except RuntimeError:  # There is no cuDNN, or (NotImplementedError) it refuses this head size.
        return None


def _gpus_have_fused_attention() -> bool:
    """It needs Ampere or later. With no GPU here the program is for another machine: assume so."""
    gpus = [device for device in jax.local_devices() if device.platform == "gpu"]
    return all(float(getattr(gpu, "compute_capability", 0)) >= 8 for gpu in gpus)
