"""The frozen Params that a Trainer with `save="trainable"` leaves out of its checkpoints."""

from fluxlet.core import Handle, Names, Param
from fluxlet.io.fingerprints import fingerprint, frozen_params
from fluxlet.tree import Tree


class FrozenBase:
    """Knows the Params of `model` as they were when its Trainer was made."""

    def __init__(self, model: Tree) -> None:
        handles = Names(model).handles.values()
        params: list[Handle] = [handle for handle in handles if isinstance(handle, Param)]
        self._at_first = {param: fingerprint(param) for param in params}

    def left_out(self, model: Tree) -> dict[str, Handle]:
        """Those that are frozen, by path. One that has changed is kept: no rerun would have it."""
        frozen = frozen_params(Names(model))
        return {path: h for path, h in frozen.items() if fingerprint(h) == self._at_first.get(h)}


def checked_save(save: object) -> bool:
    """Whether `save` asks for frozen Params to be left out."""
    if not isinstance(save, str) or save not in ("all", "trainable"):
        raise ValueError(
            f"save must be 'all' or 'trainable', got {save!r}; a path goes to fit(checkpoint=)"
        )
    return save == "trainable"
