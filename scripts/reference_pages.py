"""A MkDocs hook: the line `@public MODULE` becomes an entry for each name that MODULE exports.

mkdocstrings alone would lose a function that has its file's name, such as `ops.attention`.
"""

import pkgutil
import re
from typing import Any

# What layers and pretrained models get from base classes that are not public.
INHERITED = ["__call__", "generation_config", "preprocess", "tokenizer"]


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"(?m)^@public (\S+)$", lambda line: entries(line[1]), markdown)


def entries(module_name: str) -> str:
    module = pkgutil.resolve_name(module_name)
    public = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    return "\n\n".join(
        entry(name, value, module_name) for name, value in public.items() if callable(value)
    )


def entry(name: str, value: Any, module_name: str) -> str:
    if name != value.__name__:
        return f"## {name}\n\nAnother name for `{value.__name__}`."
    # Param and Buffer inherit most of their methods, so that page lists them all.
    inherited = module_name == "fluxlet" or [key for key in INHERITED if key in dir(value)]
    return f"::: {value.__module__}.{name}\n    options: {{inherited_members: {inherited}}}"
