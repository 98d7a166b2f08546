"""The Params that make up a quantized weight."""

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


class Codes(Fixed):
    """The whole numbers, which a printed model counts."""

    __slots__ = ()
    printed_as = "int8"
