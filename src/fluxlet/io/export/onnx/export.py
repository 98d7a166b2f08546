"""A model as an ONNX file."""

import os
from collections.abc import Callable
from typing import Any

from fluxlet.io.atomic_write import FilePath, check_writable
from fluxlet.io.export.free_sizes import warn_of
from fluxlet.io.export.onnx.interface import traced


def export_onnx(path: FilePath, model: Callable[..., Any], *example: Any) -> None:
    """Writes `model` in test mode as an ONNX file, with its present weights and any batch size.

    Inputs keep Fluxlet's layout, and are named after the model's parameters. Token ids may have any
    length, if the model allows it. Weights of over 2 GB go in a second file, whose name is `path`
    with `.data` added. This needs the extra `onnx`.

    Args:
        path: The file. If the export fails, an earlier one is kept.
        model: A model, or a function that calls one.
        *example: The inputs, as for `fl.export`.

    Raises:
        ValueError: The model draws random numbers or changes its state, or one of its operations
            has no counterpart in ONNX. The message names that operation and its layer.
    """
    if not isinstance(path, str | os.PathLike) or not callable(model):
        raise TypeError(
            "export_onnx takes a path, the model, and then inputs; got "
            f"{type(path).__name__} and {type(model).__name__} first."
        )
    try:
        from fluxlet.io.export.onnx import file
    except ModuleNotFoundError as error:
        raise ImportError('fl.export_onnx needs: pip install "fluxlet[onnx]"') from error
    check_writable(path)
    program = traced(model, example)
    warn_of(program.comparisons)
    file.write(path, file.model_of(program))
