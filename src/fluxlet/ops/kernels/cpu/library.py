"""Finding, loading and calling the compiled kernels."""

import ctypes
import functools
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from fluxlet.ops.windows import Axis, Window

INSTRUCTION_SETS = ("avx512", "avx2", "neon", "baseline")
"""The fastest first."""

# The persistent compilation cache finds a target by its name alone. Raise this number whenever a
# kernel's arguments change their meaning.
_CALLING_CONVENTION = 1


class Status(NamedTuple):
    """The instruction set in use, or None and the reason."""

    isa: str | None
    reason: str = ""


@functools.cache
def status() -> Status:
    """Load the kernels on first use, and say once if that fails."""
    if os.environ.get("FLUXLET_NATIVE") == "0":
        return Status(None, "FLUXLET_NATIVE=0")
    try:
        isa = _chosen_instruction_set()
        _register(isa)
    except (OSError, AttributeError, RuntimeError) as error:
        logging.getLogger("fluxlet").warning(
            "Fluxlet's CPU kernels are not available, so it runs on plain XLA, which is slower: "
            "%s. Reinstall with a C++ compiler, or set FLUXLET_NATIVE=0 to silence this.",
            error,
        )
        return Status(None, str(error))
    return Status(isa)


def supported_instruction_sets() -> list[str]:
    """Those that this processor can run, the fastest first."""
    supports = _open("baseline").fluxlet_cpu_supports
    supports.restype = ctypes.c_bool
    return [isa for isa in INSTRUCTION_SETS if supports(isa.encode())]


def call(
    kernel: str,
    inputs: Sequence[jax.Array | None],
    outputs: Sequence[Sequence[int] | jax.ShapeDtypeStruct],
    ints: Sequence[int],
    reals: Sequence[float] = (),
    *,
    in_place: Mapping[int, int] | None = None,
) -> Sequence[jax.Array]:
    """Run a C++ kernel; only for the `native` half of a `Kernel`.

    An input that is None arrives as a null pointer. An output given as a shape is float32.
    `in_place` maps an input to the output that takes over its memory.
    """
    present = [index for index, array in enumerate(inputs) if array is not None]
    results = [
        output
        if isinstance(output, jax.ShapeDtypeStruct)
        else jax.ShapeDtypeStruct(tuple(output), np.float32)
        for output in outputs
    ]
    aliases = {present.index(source): result for source, result in (in_place or {}).items()}
    return jax.ffi.ffi_call(_target(status().isa), results, input_output_aliases=aliases)(
        *(array for array in inputs if array is not None),
        kernel=kernel,
        present="".join("0" if array is None else "1" for array in inputs),
        ints=np.array(ints, np.int64),
        reals=np.array(reals, np.float64),
    )


def window_ints(window: Window) -> list[int]:
    """`window` as the kernels read it: always three axes."""
    axes = [Axis(1, 1, 1, 1, 0, 0)] * (3 - len(window.axes)) + list(window.axes)
    return [n for a in axes for n in (a.input, a.output, a.kernel, a.stride, a.dilation, a.before)]


def _chosen_instruction_set() -> str:
    supported = supported_instruction_sets()
    isa = os.environ.get("FLUXLET_ISA", "").lower() or supported[0]
    if isa not in supported:
        raise ValueError(f"FLUXLET_ISA is {isa!r}, but this processor runs {', '.join(supported)}")
    return isa


def _target(isa: str | None) -> str:
    return f"fluxlet_{isa}_v{_CALLING_CONVENTION}"


@functools.cache
def _open(isa: str) -> ctypes.CDLL:
    # An editable install keeps the libraries in a second folder of the package's path.
    for folder in sys.modules[__package__].__path__:
        file = Path(folder, f"libfluxlet_{isa}.so")
        if file.exists():
            return ctypes.CDLL(str(file))
    raise FileNotFoundError(f"libfluxlet_{isa}.so was not built")


@functools.cache
def _register(isa: str) -> None:
    # Before the back end starts, a rejected handler would break it instead of raising here.
    jax.devices("cpu")
    handler = jax.ffi.pycapsule(_open(isa).fluxlet_handler)
    jax.ffi.register_ffi_target(_target(isa), handler, platform="cpu")
