"""Applying transforms in turn, each to the form of image that it works on."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from fluxlet.data.collate import from_torch, is_torch_tensor
from fluxlet.data.images.pixels import Picture, as_floats, as_picture, as_pillow, is_pillow
from fluxlet.data.randomness import batch_rng

Function: TypeAlias = Callable[[Any], Any]

# Other libraries' transforms share a generator between threads, so they take turns to seed it.
_SEEDING = threading.RLock()


class Transform:
    """A transform of ours, `apply(picture, **options)`. In a row they pass on Pillow's images."""

    def __init__(self, name: str, apply: Callable[..., Picture], **options: Any) -> None:
        self.name, self.apply, self.options = name, apply, options

    def __call__(self, image: Any) -> np.ndarray:
        return as_floats(self.apply(as_picture(_channels_last(image)), **self.options))

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{k}={v!r}' for k, v in self.options.items())})"


class Pipeline:
    """A function, or several in turn, from a `Picture` to an observation."""

    def __init__(self, transform: Function | Sequence[Function] | None) -> None:
        self.steps = [(_caller(step), step) for step in _flattened(transform)]

    def __call__(self, picture: Picture) -> Any:
        image: Any = picture
        for call, step in self.steps:
            if (image := call(step, image)) is None:
                raise TypeError(f"The transform {step!r} returned None, instead of an image.")
        return _finished(image)


def _flattened(transform: Any) -> list[Function]:
    if isinstance(transform, list | tuple):
        return [step for part in transform for step in _flattened(part)]
    if transform is None:
        return []
    is_ours = str(getattr(transform, "__module__", "")).startswith("fluxlet.data.images")
    if isinstance(transform, type) or (is_ours and hasattr(transform, "__name__")):
        raise TypeError(f"{transform.__name__} makes a transform: write {transform.__name__}(...).")
    if is_ours and not isinstance(transform, Transform):
        raise TypeError(f"{transform!r} is for batches: give it to map_obs(..., batched=True).")
    if not callable(transform):
        raise TypeError(f"A transform is a function of an image, or a list; got {transform!r}.")
    return [transform]


def _caller(step: Function) -> Callable[[Any, Any], Any]:
    if isinstance(step, Transform):
        return _call_ours
    packages = {kind.__module__.partition(".")[0] for kind in type(step).__mro__}
    if "albumentations" in packages:
        return _call_albumentations
    module = getattr(step.func if isinstance(step, partial) else step, "__module__", "")
    is_theirs = packages & {"torchvision", "torch"} or str(module).startswith("torchvision.")
    return _call_torchvision if is_theirs else _call_plain


def _call_ours(step: Transform, image: Any) -> Picture:
    is_ready = is_pillow(image) and image.mode == "RGB"
    return step.apply(image if is_ready else as_picture(_finished(image)), **step.options)


def _call_plain(step: Function, image: Any) -> Any:
    return step(_finished(image))


def _call_torchvision(step: Function, image: Any) -> Any:
    """Gives `step` a Pillow image or a tensor, since it would return a NumPy array unchanged."""
    import torch

    image = image if is_pillow(image) or is_torch_tensor(image) else as_pillow(image)
    seed, generator = _new_seed(), torch.default_generator
    with _SEEDING:
        state = generator.get_state()
        try:
            generator.manual_seed(seed)
            return step(image)
        finally:
            generator.set_state(state)


def _call_albumentations(step: Any, image: Any) -> Any:
    """Gives `step` bytes, since its `Normalize` assumes that white is 255 even in floats."""
    pixels, seed = np.array(image if is_pillow(image) else as_pillow(_finished(image))), _new_seed()
    with _SEEDING:
        if hasattr(step, "set_random_seed"):  # Older versions have none.
            step.set_random_seed(seed)
        return step(image=pixels)["image"]


def _new_seed() -> int:
    return int(batch_rng().integers(2**31))


def _channels_last(image: Any) -> Any:
    """A PyTorch tensor is taken to have its channels first, unless its shape says otherwise."""
    if not is_torch_tensor(image):
        return image
    array = from_torch(image)
    is_first = array.ndim == 3 and (array.shape[0] <= 4 or array.shape[2] > 4)
    return array.transpose(1, 2, 0) if is_first else array


def _finished(image: Any) -> Any:
    """An image as float32, with channels last. Anything else, such as two views, stays as it is."""
    if is_pillow(image):
        is_ready = image.mode in ("RGB", "L")
        return np.atleast_3d(as_floats(image if is_ready else as_picture(image)))
    if not isinstance(array := _channels_last(image), np.ndarray):
        return image
    if array.dtype == np.uint8:
        return array / np.float32(255)
    return array.astype(np.float32) if array.dtype == np.float64 else array
