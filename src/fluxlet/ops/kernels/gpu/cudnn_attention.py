"""cuDNN's fused attention, as a back end for programs that are lowered for an NVIDIA GPU.

The arguments are those of ../attention.py. Both passes make the same forward call, which lets XLA
merge them.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fluxlet.ops.kernels.dispatch.backend import Backend, Implementation, Signature

Array = jax.Array


@dataclasses.dataclass(frozen=True)
class _CudnnAttention(Backend):
    name = "cuDNN"
    platform = "cuda"
    # Outside one, JAX's cuDNN calls need a list of devices that it gathers before lowering.
    always_in_shard_map = True

    function: Implementation

    def reason_to_decline(self, signature: Signature) -> str | None:
        q, k, v, mask, bias, seeds = signature.arguments[:6]
        causal = signature.options["causal"]
        if mask is not None or bias is not None:
            return "it does not give zeros for a query that a mask or a bias leaves no key"
        if signature.options["window"]:
            return "it is not given a window"
        if seeds is not None:
            return "it would draw its own dropout"
        return _unsuitable_arrays(q, k, v, causal) or _refusal(q, k, v, causal)

    def implementation(self, signature: Signature) -> Implementation:
        return self.function


def forward(portable: Implementation) -> Backend:
    """`portable` gives the statistics, which no backward pass on a GPU reads: XLA drops them."""

    def attend(*inputs: Any, **options: Any) -> Sequence[Array]:
        _, *statistics = portable(*inputs, **options)
        return _with_pull_back(*inputs[:3], causal=options["causal"])[0], *statistics

    return _CudnnAttention(attend)


def _gradients(*arrays: Any, causal: bool, **_: Any) -> Sequence[Array]:
    return _with_pull_back(*arrays[:3], causal=causal)[1](arrays[-1])


BACKWARD = _CudnnAttention(_gradients)


def _with_pull_back(*qkv: Array, causal: bool) -> tuple[Array, Callable[[Array], Sequence[Array]]]:
    attend = jax.nn.dot_product_attention
    return jax.vjp(functools.partial(attend, is_causal=causal, implementation="cudnn"), *qkv)


def _unsuitable_arrays(q: Any, k: Any, v: Any, causal: bool) -> str | None:
    if q.dtype not in (jnp.float16, jnp.bfloat16):
        return f"it takes float16 and bfloat16, not {q.dtype}"
    if causal and q.shape[1] != k.shape[1]:
        return "it aligns causality to the first key, and the queries and keys differ in number"
    if k.shape != v.shape:
        return "the keys and the values differ in size"
    return "an array is empty" if 0 in (q.size, k.size) else None


def _refusal(q: Any, k: Any, v: Any, causal: bool) -> str | None:
    if not _gpus_have_fused_attention():
        return "its fused attention needs Ampere or a later GPU"
    types = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (q, k, v))
    try:
        jax.eval_shape(lambda *qkv: _with_pull_back(*qkv, causal=causal)[0], *types)
    except RuntimeError as error:  # No cuDNN, or (NotImplementedError) a head size that it lacks.
        return f"JAX says: {error}"
    return None


def _gpus_have_fused_attention() -> bool:
    """With no GPU here the program is for another machine: assume so."""
    gpus = [device for device in jax.local_devices() if device.platform == "gpu"]
    return all(float(getattr(gpu, "compute_capability", 0)) >= 8 for gpu in gpus)
