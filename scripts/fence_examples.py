"""A Griffe extension that fences the `>>>` examples in docstrings, which Markdown would quote."""

import re
from typing import Any

import griffe

_FENCED_OR_EXAMPLE = re.compile(r"(?ms)^```.*?^```|^(>>> .*?)(?=\n\n|\Z)")


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = _FENCED_OR_EXAMPLE.sub(
                lambda found: f"```pycon\n{found[1]}\n```" if found[1] else found[0],
                obj.docstring.value,
            )
