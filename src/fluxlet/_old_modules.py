"""The names that modules had in a release, by which its pickles find classes and functions."""

import importlib
import sys
import types
from collections.abc import Callable

# A released module, and the one that has its contents now. Both are under `fluxlet`.
MOVED_MODULES = {
    "core.arguments": "core.compiler.cache_key",
    "core.blame": "core.model.error_paths",
    "core.compilation": "core.compiler.jit",
    "core.control": "core.transforms.control_flow",
    "core.differentiation": "core.transforms.gradient",
    "core.exclusion": "core.handles.locking",
    "core.frames": "core.handles.frames",
    "core.grads": "core.model.grads",
    "core.handle": "core.handles.handle",
    "core.host_draws": "core.tracing.host_random_check",
    "core.mapping": "core.model.fmap",
    "core.mentions": "core.tracing.bytecode",
    "core.modes": "core.model.modes",
    "core.module": "core.model.module",
    "core.names": "core.model.paths",
    "core.operators": "core.handles.arithmetic",
    "core.overlays": "core.handles.scopes",
    "core.packing": "core.tracing.packing",
    "core.param": "core.handles.param",
    "core.parameters": "core.model.params",
    "core.printing": "core.model.printing",
    "core.program": "core.compiler.program",
    "core.purity": "core.transforms.functional",
    "core.randomness": "core.handles.random",
    "core.reasons": "core.compiler.recompile_reason",
    "core.shapes": "core.transforms.shape_inference",
    "core.snapshot": "core.tracing.snapshot",
    "core.staging": "core.tracing.staging",
    "core.state": "core.model.state",
    "core.strays": "core.transforms.untrained_check",
    "core.transformed": "core.tracing.transformed",
    "core.vectorisation": "core.transforms.vmap",
    "core.watch": "core.tracing.dependencies",
    "data.batches": "data.collate",
    "data.datasets": "data.builtin.datasets",
    "data.download": "data.builtin.download",
    "data.idx": "data.builtin.idx",
    "data.views": "data.transforms",
    "io.atomic": "io.atomic_write",
    "io.container": "io.safetensors.file",
    "io.diagnosis": "io.safetensors.diagnosis",
    "io.filling": "io.load_into",
    "io.manifest": "io.checkpoint.manifest",
    "io.memory": "io.host_memory",
    "io.torch_flatten": "io.torch.flatten_order",
    "io.torch_layouts": "io.torch.layouts",
    "io.torch_state": "io.torch.load",
    "io.transfer": "io.host_arrays",
    "losses.alignment": "losses._ctc",
    "losses.metric": "losses.embedding",
    "losses.overlap": "losses.segmentation",
    "models.generation": "models.text.generation",
    "models.gpt": "models.text.gpt2",
    "models.residual": "models.vision.resnet",
    "models.sampling": "models.text.sampling",
    "nn.cache": "nn.kv_cache",
    "ops.floating": "ops.dtypes",
    "ops.geometry": "ops.windows",
    "ops.native.attention": "ops.kernels.attention",
    "ops.native.batch_norm": "ops.kernels.batch_norm",
    "ops.native.cells": "ops.kernels.recurrent_cells",
    "ops.native.conv_algorithms": "ops.kernels.conv.cpu_algorithms",
    "ops.native.conv_fused": "ops.kernels.conv.epilogue",
    "ops.native.conv_primitive": "ops.kernels.conv.primitive",
    "ops.native.conv_problem": "ops.kernels.conv.problem",
    "ops.native.conv_rewrites": "ops.kernels.conv.cpu_rewrites",
    "ops.native.cross_entropy": "ops.kernels.cross_entropy",
    "ops.native.cudnn": "ops.kernels.gpu.cudnn_attention",
    "ops.native.dense": "ops.kernels.dense",
    "ops.native.derivative": "ops.kernels.dispatch.custom_backward",
    "ops.native.keep": "ops.kernels.fusion_barrier",
    "ops.native.kernel": "ops.kernels.dispatch.kernel",
    "ops.native.layer_norm": "ops.kernels.layer_norm",
    "ops.native.library": "ops.kernels.cpu.library",
    "ops.native.lowering": "ops.kernels.dispatch.lowering",
    "ops.native.pooling": "ops.kernels.pooling",
    "ops.native.recurrent": "ops.kernels.recurrent",
    "ops.native.update": "ops.kernels.adam",
    "optim.adam": "optim.rules.adam",
    "optim.adaptive": "optim.rules.adaptive",
    "optim.composition": "optim.rules.composition",
    "optim.descent": "optim.rules.descent",
    "optim.gradients": "optim.engine.gradients",
    "optim.hyperparameters": "optim.engine.hyperparameters",
    "optim.joint_stages": "optim.engine.fused_stages",
    "optim.modifiers": "optim.rules.clip_decay_accumulate",
    "optim.muon": "optim.rules.muon",
    "optim.ranges": "optim.rules.validation",
    "optim.records": "optim.engine.checkpoint",
    "optim.rule": "optim.rules.base",
    "optim.schedule_records": "optim.engine.schedule_checkpoint",
    "optim.slots": "optim.engine.state",
    "optim.stages": "optim.engine.stage",
    "placement.backend": "placement.gpu_preference",
    "train.batches": "train.batch_arguments",
    "train.exchange": "train.parallel.collectives",
    "train.fitting": "train.fit",
    "train.guard": "train.nonfinite",
    "train.journal": "train.resume",
    "train.layout": "train.parallel.single_device",
    "train.objective": "train.loss_function",
    "train.saving": "train.checkpoint",
    "train.sharding": "train.parallel.mesh",
    "tree.layout": "tree.structure",
}

# Single names of a released module that were renamed, or went somewhere else than the rest.
MOVED_NAMES: dict[str, str] = {
    "train.guard.LossScale": "train.loss_scale.LossScale",
    "train.layout.Layout": "train.parallel.single_device.Strategy",
    "train.sharding.ClusterLayout": "train.parallel.mesh.ClusterStrategy",
    "train.sharding.MeshLayout": "train.parallel.mesh.MeshStrategy",
}


def register() -> None:
    """Make the old names importable."""
    # Not through a finder: the import would then replace `core.state`, a function, with a module.
    for old in MOVED_MODULES:
        module = sys.modules[f"fluxlet.{old}"] = types.ModuleType(f"fluxlet.{old}")
        vars(module)["__getattr__"] = _finder(old)


def _finder(old: str) -> Callable[[str], object]:
    def find(name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        place = MOVED_NAMES.get(f"{old}.{name}", f"{MOVED_MODULES[old]}.{name}")
        module, _, name = place.rpartition(".")
        return getattr(importlib.import_module(f"fluxlet.{module}"), name)

    return find
