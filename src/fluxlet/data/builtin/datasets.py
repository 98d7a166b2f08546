"""Small real image data sets, ready to train on."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fluxlet.data.builtin.download import fetch
from fluxlet.data.builtin.idx import read_idx

Split = tuple[np.ndarray, np.ndarray]

_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)


@dataclass(frozen=True)
class _Published:
    """Where the four files of a data set in MNIST's layout are to be had."""

    name: str
    torchvision_folder: str
    mirrors: tuple[str, ...]
    hashes: tuple[str, ...]
    debian_folder: Path | None = None


_FASHION_MNIST = _Published(
    name="fashion-mnist",
    torchvision_folder="FashionMNIST/raw",
    mirrors=(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    ),
    hashes=(
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    ),
    debian_folder=Path("/usr/share/datasets/fashion-mnist"),
)

_MNIST = _Published(
    name="mnist",
    torchvision_folder="MNIST/raw",
    mirrors=(
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
    ),
    hashes=(
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ),
)


def digits() -> tuple[Split, Split]:
    """The 8x8 handwritten digits (Alpaydin and Kaynak) that scikit-learn ships. No network.

    Returns `(x_train, y_train), (x_test, y_test)`: float32 images of shape `(N, 8, 8, 1)` in
    [0, 1] and int32 labels. The split is fixed: every fifth image, in order of class, is held out.

    ```pycon
    >>> (x, y), (x_test, y_test) = data.digits()
    >>> x.shape, y_test.shape
    ((1437, 8, 8, 1), (360,))

    ```
    """
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        raise ImportError("data.digits() needs scikit-learn: pip install scikit-learn") from error
    loaded = load_digits()
    x, y = _as_split(loaded.images, loaded.target, white=16)
    held_out = np.zeros(len(y), bool)
    held_out[np.argsort(y, kind="stable")[::5]] = True
    return (x[~held_out], y[~held_out]), (x[held_out], y[held_out])


def fashion_mnist(root: str | os.PathLike[str] | None = None) -> tuple[Split, Split]:
    """Fashion-MNIST (Xiao, Rasul and Vollgraf): 60,000 + 10,000 pictures of clothes.

    Reads the folder `root`, then Debian's `dataset-fashion-mnist` package, then a cached download
    whose hash is checked. Returns `(x_train, y_train), (x_test, y_test)`: float32 images of shape
    `(N, 28, 28, 1)` in [0, 1] and int32 labels from 0 to 9.
    """
    return _load(_FASHION_MNIST, root)


def mnist(root: str | os.PathLike[str] | None = None) -> tuple[Split, Split]:
    """MNIST (LeCun, Cortes and Burges): 60,000 + 10,000 handwritten digits.

    Reads the folder `root`, then a cached download; the result is like `fashion_mnist`'s.
    """
    return _load(_MNIST, root)


def _load(published: _Published, root: str | os.PathLike[str] | None) -> tuple[Split, Split]:
    paths = (
        (root is not None and _in_given_folder(published, Path(root).expanduser()))
        or (published.debian_folder and _in_folder(published.debian_folder))
        or _downloaded(published)
    )
    return _read_split(*paths[:2]), _read_split(*paths[2:])


def _in_given_folder(published: _Published, root: Path) -> list[Path]:
    if root.is_file():
        raise NotADirectoryError(f"root must be the folder that holds the files; got {root}.")
    paths = _in_folder(root / published.torchvision_folder) or _in_folder(root)
    if not paths:
        log = logging.getLogger("fluxlet")
        log.warning("%s holds no %s files, so they are taken from elsewhere.", root, published.name)
    return paths


def _in_folder(folder: Path) -> list[Path]:
    """The four files, or none if the folder has none of them."""
    found = {name: _find(folder, name) for name in _FILES}
    missing = [name for name, path in found.items() if path is None]
    if 0 < len(missing) < len(_FILES):
        raise FileNotFoundError(f"{folder} holds part of the data set: it lacks {missing}.")
    return [path for path in found.values() if path]


def _find(folder: Path, name: str) -> Path | None:
    plain = name.removesuffix(".gz")
    dotted = plain.replace("-idx", ".idx")  # The name inside MNIST's archives.
    spellings = (name, plain, dotted, f"{dotted}.gz", f"{plain}/{plain}", f"{plain}/{dotted}")
    return next((folder / s for s in spellings if (folder / s).is_file()), None)


def _downloaded(published: _Published) -> list[Path]:
    from platformdirs import user_cache_path

    folder = user_cache_path("fluxlet") / "datasets" / published.name
    try:
        for name, sha256 in zip(_FILES, published.hashes, strict=True):
            fetch(published.mirrors, sha256, folder / name)
    except OSError as error:
        package = f" On Debian or Ubuntu, `apt install dataset-{published.name}` installs them."
        raise FileNotFoundError(
            f"{published.name} is not on this machine and could not be downloaded ({error}). "
            f"Get {', '.join(_FILES)} from {published.mirrors[0]} and pass their folder as `root`."
            + (package if published.debian_folder else "")
        ) from error
    return [folder / name for name in _FILES]


def _read_split(images_path: Path, labels_path: Path) -> Split:
    images, labels = read_idx(images_path), read_idx(labels_path)
    if len(images) != len(labels):
        raise ValueError(
            f"{images_path} holds {len(images)} images, but {labels_path} {len(labels)} labels."
        )
    return _as_split(images, labels, white=255)


def _as_split(images: np.ndarray, labels: np.ndarray, white: int) -> Split:
    return np.divide(images[..., None], white, dtype=np.float32), labels.astype(np.int32)
