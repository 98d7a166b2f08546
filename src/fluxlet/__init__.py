"""Fluxlet (interim: names resolve lazily from the packages' __all__)."""

import importlib
from typing import Any

import jax

jax.config.update("jax_explicit_x64_dtypes", "allow")
__version__ = "0.1.0"
try:
    from fluxlet._process import configure_process

    configure_process()
except ImportError:
    pass


def __getattr__(name: str) -> Any:
    if name in ("callbacks", "distributed"):
        return importlib.import_module(f"fluxlet.train.{name}")
    if name in ("nn", "ops", "optim", "data", "losses", "models"):
        return importlib.import_module(f"fluxlet.{name}")
    if name == "info":
        return importlib.import_module("fluxlet._info").info
    packages = ("tree", "core", "placement", "io", "train")
    if name not in packages and not name.startswith("_"):
        for package in packages:
            try:
                module = importlib.import_module(f"fluxlet.{package}")
            except ModuleNotFoundError as error:
                if error.name != f"fluxlet.{package}":
                    raise
                continue
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'fluxlet' has no attribute {name!r}")
