"""Transforms of a batch, which blend its images and their labels."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fluxlet._checks import checked_count
from fluxlet.data.collate import Batch
from fluxlet.data.images.options import checked_number
from fluxlet.data.images.pipeline import Function
from fluxlet.data.randomness import batch_rng


def mixup(classes: int, alpha: float = 1.0) -> Function:
    """Blends each image of a batch `(images, labels)` with the one before it.

    The labels become probabilities, `(N, classes)`, which `losses.cross_entropy` takes. The share
    of the other image is drawn for each batch, from Beta(`alpha`, `alpha`).

    ```pycon
    >>> pairs = np.zeros((8, 4, 4, 3), np.float32), np.arange(8) % 2
    >>> mixed = data.map_obs(data.images.mixup(2), pairs, batched=True)
    >>> [labels.shape for images, labels in data.DataLoader(mixed, 8)]
    [(8, 2)]

    ```
    """
    return _mixer("mixup", _blended, classes, alpha)


def cutmix(classes: int, alpha: float = 1.0) -> Function:
    """As `mixup`, but pastes in a random box of the other image. Labels are weighted by area."""
    return _mixer("cutmix", _pasted, classes, alpha)


Mix = Callable[[np.ndarray, float], tuple[np.ndarray, float]]


def _mixer(name: str, mix: Mix, classes: int, alpha: float) -> Function:
    classes = checked_count(classes, "classes", least=2)
    return _Mixer(name, mix, classes, checked_number(alpha, "alpha", least=1e-6))


@dataclass(frozen=True, repr=False)
class _Mixer:
    name: str
    mix: Mix
    classes: int
    alpha: float

    def __call__(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(batch, tuple | list) or len(batch) != 2 or np.ndim(batch[0]) != 4:
            raise TypeError(
                f"{self.name} takes a batch (images, labels), with images (N, H, W, channels). "
                "Give it to map_obs(..., batched=True)."
            )
        if (images := np.asarray(batch[0])).dtype.kind in "iub":
            raise TypeError(f"{self.name} needs images of floats; got {images.dtype}.")
        images, share = self.mix(images, float(batch_rng().beta(self.alpha, self.alpha)))
        return images, _blended(self._probabilities(np.asarray(batch[1])), share)[0]

    def __repr__(self) -> str:
        return f"{self.name}({self.classes}, alpha={self.alpha})"

    def _probabilities(self, labels: np.ndarray) -> np.ndarray:
        if labels.shape[1:] == (self.classes,):
            return labels.astype(np.float32)
        chosen = labels.reshape(-1, 1) == np.arange(self.classes)
        if labels.ndim != 1 or not chosen.any(axis=1).all():
            raise ValueError(
                f"{self.name} needs labels from 0 to {self.classes - 1}, or {self.classes} "
                f"probabilities for each image; got {np.array2string(labels, threshold=16)}."
            )
        return chosen.astype(np.float32)


def _blended(rows: np.ndarray, share: float) -> tuple[np.ndarray, float]:
    return (1 - share) * rows + share * np.roll(rows, 1, axis=0), share


def _pasted(images: np.ndarray, share: float) -> tuple[np.ndarray, float]:
    """The box may cross an edge, so its real share is returned too."""
    rows, columns = (_span(side, math.sqrt(share)) for side in images.shape[1:3])
    mixed, box = images.copy(), images[:, rows, columns]
    mixed[:, rows, columns] = np.roll(box, 1, axis=0)
    return mixed, box.size / images.size


def _span(side: int, share: float) -> slice:
    centre, half = int(batch_rng().integers(side)), int(side * share / 2)
    return slice(max(centre - half, 0), centre + half)
