"""Naming, in an error, the layer that raised it."""

from typing import NamedTuple

from fluxlet.core.model.printing import Printed, layer_title
from fluxlet.tree import walk


class _Origin(NamedTuple):
    """`title` stands at `path` in the Module whose id is `root`."""

    title: str
    message: str | None
    root: int
    path: str = ""

    def text(self) -> str:
        return f"{self.title} at {self.path}" if self.path else self.title


def blame(error: Exception, module: Printed) -> None:
    """Record that `error` is leaving a call of `module`: the layer's path grows at each level."""
    known = vars(error).get("_fluxlet_origin")
    try:
        origin = _extended(known, module) if known else _first(error, module)
    except Exception:  # A broken or cyclic tree must not hide the error that it caused.
        return
    vars(error)["_fluxlet_origin"] = origin
    if origin.message is not None:
        error.args = (f"{origin.text()}: {origin.message}",)
        return
    notes = vars(error).setdefault("__notes__", [])
    if known and (stale := f"Raised in {known.text()}.") in notes:
        notes.remove(stale)
    notes.append(f"Raised in {origin.text()}.")


def _first(error: Exception, module: Printed) -> _Origin:
    args = error.args
    plain = type(error) in (ValueError, TypeError) and len(args) == 1 and isinstance(args[0], str)
    return _Origin(layer_title(module), args[0] if plain else None, id(module))


def _extended(origin: _Origin, module: Printed) -> _Origin:
    for visit in walk(module):
        if id(visit.node) == origin.root:
            path = ".".join(filter(None, (visit.path, origin.path)))
            return origin._replace(root=id(module), path=path)
    return origin
