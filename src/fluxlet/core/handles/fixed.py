"""The Params that make up a quantized weight."""

import jax
import numpy as np

from fluxlet._jax_internals import Tracer
from fluxlet.core.handles.param import Param
from fluxlet.core.types import ArrayLike


class Fixed(Param):
    """It stays frozen, even under `fl.unfreeze`. A printed model counts only its bytes."""

    __slots__ = ()
    printed_as: str | None = None

    def _set_up(self, array: ArrayLike) -> None:
        super()._set_up(array)
        self._frozen = True

    def _set_frozen(self, frozen: bool) -> None:
        pass

    def is_spoilt_by(self, old: jax.Array, new: jax.Array) -> bool:
        """Whether `new` is arithmetic on `old`, and not a copy, a cast, a mask or a summary."""
        if new is old or new.shape != old.shape or new.dtype == bool or isinstance(new, Tracer):
            return False
        before, after = np.asarray(old, np.float32), np.asarray(new, np.float32)
        return bool(after.any()) and not np.allclose(after, before, rtol=2**-8)


class Codes(Fixed):
    """The whole numbers, which a printed model counts."""

    __slots__ = ()
    printed_as = "int8"
