"""Unlabelled images in files or in Parquet tables."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from quintain.core import listing
from quintain.core.errors import QuintainError
from quintain.core.steps import Array
from quintain.tasks.images.data.parquet_images import ParquetImages, open_parquet
from quintain.tasks.images.data.source import pick_column


class ImageSource:
    """The images under a path, numbered in order of their names or rows."""

    photos: Array
    """For each image, the number of the photograph that it was cut from."""

    def read(self, rows: Sequence[int]) -> Iterator[tuple[bytes, str]]:
        """Each file with its name. The rows are in ascending order."""
        raise NotImplementedError


class FolderSource(ImageSource):
    def __init__(self, root: Path, names: list[str]) -> None:
        self.root, self.names, self.photos = root, names, np.arange(len(names))

    def read(self, rows: Sequence[int]) -> Iterator[tuple[bytes, str]]:
        return (((self.root / self.names[row]).read_bytes(), self.names[row]) for row in rows)


class ParquetSource(ImageSource):
    def __init__(self, paths: list[Path], image: str | None, photo: str | None) -> None:
        self._images = ParquetImages(paths, image)
        values: list[object] = []
        for path in paths:
            with open_parquet(path) as file:
                names = file.schema_arrow.names
                if photo or "photo" in map(str.casefold, names):
                    values += file.read([pick_column("photo", photo or "photo", names, (), path.name)])[0].to_pylist()
                else:
                    values += [None] * file.metadata.num_rows
        photos = [f"row {row:012}" if value is None else f"photo {value}" for row, value in enumerate(values)]
        self.photos = np.unique(photos, return_inverse=True)[1]

    def read(self, rows: Sequence[int]) -> Iterator[tuple[bytes, str]]:
        return self._images.read(rows)


@functools.lru_cache(maxsize=4)  # A fetched path is named after its contents, so it cannot go stale.
def images_under(path: Path) -> FolderSource:
    root, files = (path, path.rglob("*")) if path.is_dir() else (path.parent, iter([path]))
    names = [file.relative_to(root).as_posix() for file in files if listing.is_image(file.name) and file.is_file()]
    return FolderSource(root, sorted(names))


@functools.lru_cache(maxsize=4)
def open_source(path: Path, image: str | None = None, photo: str | None = None) -> ImageSource:
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    tables = [file for file in files if file.suffix.lower() == ".parquet" and file.is_file()]
    source = ParquetSource(tables, image, photo) if tables else images_under(path)
    if not len(source.photos):
        raise QuintainError("Found no images. Give PGM, PNG or JPEG files, or Parquet files that hold them.")
    return source
