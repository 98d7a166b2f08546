"""Where a tree's arrays live, and in what precision."""

from fluxlet.placement.devices import cpu, gpu, to_device
from fluxlet.placement.gpu_preference import gpu_backend
from fluxlet.placement.precision import bf16, f16, f32, f64

__all__ = ["bf16", "cpu", "f16", "f32", "f64", "gpu", "gpu_backend", "to_device"]
