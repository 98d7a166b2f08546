"""Makes each public namespace importable by its public name, wherever its file is."""

import sys
from types import ModuleType


def register(name: str) -> None:
    """Enter the modules that the module `name` exports, and theirs, as its submodules."""
    module = sys.modules[name]
    for export in module.__all__:
        if isinstance(value := getattr(module, export), ModuleType):
            sys.modules[f"{name}.{export}"] = value
            register(f"{name}.{export}")
