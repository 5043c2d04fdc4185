"""MNIST and Fashion-MNIST, which are published as the same four IDX files."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nnjit.datasets import download, idx
from nnjit.datasets.examples import Examples, examples
from nnjit.errors import DataError

Root = str | os.PathLike[str] | None

SHAPES = {
    "train-images-idx3-ubyte": (60_000, 28, 28),
    "train-labels-idx1-ubyte": (60_000,),
    "t10k-images-idx3-ubyte": (10_000, 28, 28),
    "t10k-labels-idx1-ubyte": (10_000,),
}


@dataclass(frozen=True)
class Publication:
    """Where a data set is found. `files` are the training images and labels, then the test ones."""

    name: str
    files: tuple[idx.IdxFile, ...]
    mirrors: tuple[str, ...]
    system_folder: Path | None = None


def _files(*checksums: str) -> tuple[idx.IdxFile, ...]:
    return tuple(idx.IdxFile(name, SHAPES[name], sha256) for name, sha256 in zip(SHAPES, checksums, strict=True))


MNIST = Publication(
    "mnist",
    _files(
        "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    ),
    mirrors=(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        "https://storage.googleapis.com/cvdf-datasets/mnist",
    ),
)

FASHION_MNIST = Publication(
    "fashion-mnist",
    _files(
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ),
    mirrors=(
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
    ),
    system_folder=Path("/usr/share/datasets/fashion-mnist"),
)


def mnist(root: Root = None) -> tuple[Examples, Examples]:
    """MNIST's handwritten digits: 60,000 training and 10,000 test images of shape (1, 28, 28).

    `root` is a folder that holds the four IDX files, gzipped or not. Without it they are downloaded once.
    """
    return _load(MNIST, root)


def fashion_mnist(root: Root = None) -> tuple[Examples, Examples]:
    """Zalando's clothes, in ten classes: 60,000 training and 10,000 test images of shape (1, 28, 28).

    `root` is a folder that holds the four IDX files, gzipped or not. Without it they come from Debian's
    `dataset-fashion-mnist` package if that is installed, and are otherwise downloaded once.
    """
    return _load(FASHION_MNIST, root)


def _load(publication: Publication, root: Root) -> tuple[Examples, Examples]:
    if not isinstance(root, str | os.PathLike | None):
        raise DataError(f"root must be the path of a folder of IDX files, or None; got {root!r}.")
    x_train, y_train, x_test, y_test = (_values(publication, file, root) for file in publication.files)
    return examples(x_train, y_train, full_scale=255), examples(x_test, y_test, full_scale=255)


def _values(publication: Publication, file: idx.IdxFile, root: Root) -> NDArray[np.uint8]:
    if root is not None:
        path = _find(Path(root).expanduser(), file)
        if path is None:
            raise DataError(
                f"root={os.fspath(root)!r} is not a folder that holds {file.name} or {file.name}.gz. "
                f"Name the folder with the four IDX files, or leave root out to download {publication.name}."
            )
        return idx.read(path, file)
    if publication.system_folder is not None and (path := _find(publication.system_folder, file)):
        return idx.read(path, file)
    return download.fetch(file, publication.mirrors, download.cache_folder() / publication.name)


def _find(folder: Path, file: idx.IdxFile) -> Path | None:
    return next((path for path in (folder / file.name, folder / f"{file.name}.gz") if path.is_file()), None)
