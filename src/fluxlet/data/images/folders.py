"""Data sets of image files, which are read only when they are asked for."""

import os
from collections.abc import Iterable, Sequence

import numpy as np

from fluxlet.data.collate import Batch, Observation, stack_observations
from fluxlet.data.images.listing import images_in, labelled_images
from fluxlet.data.images.pipeline import Function, Pipeline
from fluxlet.data.images.pixels import read
from fluxlet.data.sources import Source


class ImageFiles(Source):
    """The image in each of `paths`."""

    def __init__(self, paths: list[str], pipeline: Pipeline) -> None:
        self.paths, self._pipeline = paths, pipeline

    def __len__(self) -> int:
        return len(self.paths)

    def __repr__(self) -> str:
        return f"<{len(self):,} images>"

    def observations(self, indices: np.ndarray) -> list[Observation]:
        return [self._image(index) for index in indices]

    def batch(self, indices: np.ndarray) -> Batch:
        first = self._image(indices[0])
        if not isinstance(first, np.ndarray):
            return stack_observations([first, *map(self._image, indices[1:])])
        # Each is copied while it is in the cache, and its memory serves the next.
        images = np.empty((len(indices), *first.shape), first.dtype)
        for row, index in enumerate(indices):
            image = self._image(index) if row else first
            if np.shape(image) != first.shape:
                raise ValueError(
                    f"Cannot batch {self.paths[indices[0]]}, of shape {first.shape}, with "
                    f"{self.paths[index]}, of shape {np.shape(image)}. Give them one size with a "
                    "transform, such as data.images.resize((224, 224))."
                )
            np.copyto(images[row, ...], image)
        return images

    def _image(self, index: int) -> Observation:
        picture = read(self.paths[index])
        try:
            return self._pipeline(picture)
        except Exception as error:
            error.add_note(f"The transform was given {self.paths[index]}.")
            raise


class ImageFolder(ImageFiles):
    """The image in each of `paths`, with its one of `labels`: an index into `classes`."""

    def __init__(self, by_class: dict[str, list[str]], pipeline: Pipeline) -> None:
        super().__init__([path for paths in by_class.values() for path in paths], pipeline)
        self.classes, counts = list(by_class), [len(paths) for paths in by_class.values()]
        self.labels = np.repeat(np.arange(len(counts), dtype=np.int32), counts)

    def __repr__(self) -> str:
        return f"<{len(self):,} images in {len(self.classes):,} classes>"

    def observations(self, indices: np.ndarray) -> list[Observation]:
        return list(zip(super().observations(indices), self.labels[indices].tolist(), strict=True))

    def batch(self, indices: np.ndarray) -> Batch:
        return super().batch(indices), self.labels[indices]


def image_folder(
    root: str | os.PathLike,
    transform: Function | Sequence[Function] | None = None,
    *,
    classes: Sequence[str] | None = None,
) -> ImageFolder:
    """A data set of `(image, label)`, from a folder in `root` for each class.

    An image is upright RGB, as float32 `(H, W, 3)` from 0 to 1. The data set has the names of its
    `classes`, and each observation's file and label in `paths` and `labels`.

    Args:
        root: The folder of the classes' folders, which may have folders of their own.
        transform: A function of an image, or a list of them, such as those of `data.images`.
        classes: The folders' names in the order of their labels. By default, all of them, sorted.
            Give a test set the training set's, in case it lacks a class.
    """
    return ImageFolder(labelled_images(_full_path(root), classes), Pipeline(transform))


def image_files(
    files: str | os.PathLike | Iterable[str | os.PathLike],
    transform: Function | Sequence[Function] | None = None,
) -> ImageFiles:
    """A data set of images without labels, read as `image_folder` reads them.

    `files` is a file or a folder, or a list of them. The data set's `paths` has each image's file:
    in the order given, and a folder's sorted by name.
    """
    given = [files] if isinstance(files, str | os.PathLike) else list(files)
    paths: list[str] = []
    for path in map(_full_path, given):
        paths += [path] if os.path.isfile(path) else images_in(path)
    if not paths:
        raise ValueError(f"There are no images in {[os.fspath(path) for path in given]}.")
    return ImageFiles(paths, Pipeline(transform))


def _full_path(path: str | os.PathLike) -> str:
    """Absolute, so that it stays right if the working directory changes."""
    return os.path.abspath(os.path.expanduser(path))
