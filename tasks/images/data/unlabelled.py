"""Unlabelled images in files or in Parquet tables."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from quintain.core import listing
from quintain.core.errors import QuintainError
from quintain.core.files import Photos, digest
from quintain.core.folders import Folder, folder_at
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

    def only(self, files: Photos, rows: Sequence[int]) -> Photos:
        """The source's own `files`, for a step that reads these rows. Of a folder, only they are shipped and keyed."""
        return files


class FolderSource(ImageSource):
    def __init__(self, folder: Folder) -> None:
        self._folder, self.names = folder, list(filter(listing.is_image, folder.names))
        self.photos = np.arange(len(self.names))

    def read(self, rows: Sequence[int]) -> Iterator[tuple[bytes, str]]:
        names = [self.names[row] for row in rows]
        return zip(self._folder.read(names), names, strict=True)

    def only(self, files: Photos, rows: Sequence[int]) -> Photos:
        if not self._folder.listed:
            return files
        return files.keyed(digest([self._naming, self._folder.digest([self.names[row] for row in rows])]))

    @functools.cached_property
    def _naming(self) -> str:
        return digest(self.names)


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


@functools.lru_cache(maxsize=4)
def images_under(folder: Folder) -> FolderSource:
    return FolderSource(folder)


@functools.lru_cache(maxsize=4)
def open_source(where: Folder | Path, image: str | None = None, photo: str | None = None) -> ImageSource:
    folder = folder_at(where) if isinstance(where, Path) else where
    tables = sorted(folder.root / name for name in folder.names if name.lower().endswith(".parquet"))
    source = ParquetSource(tables, image, photo) if tables else images_under(folder)
    if not len(source.photos):
        raise QuintainError("Found no images. Give PGM, PNG or JPEG files, or Parquet files that hold them.")
    return source
