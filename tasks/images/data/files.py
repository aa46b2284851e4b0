"""Data in the user's own files."""

import functools
import os
from pathlib import Path
from typing import ClassVar

from quintain.core import listing
from quintain.core.errors import QuintainError
from quintain.core.files import Fetcher, Files
from quintain.tasks.images.data.folder import FolderReader
from quintain.tasks.images.data.listed import ListedReader
from quintain.tasks.images.data.npz import NpzReader
from quintain.tasks.images.data.parquet import ParquetReader
from quintain.tasks.images.data.parts import of_part, part_in
from quintain.tasks.images.data.source import Reader, Source
from quintain.tasks.images.data.split import Mean, Std


class ImageFiles(Files):
    """Files of images. A table among them travels with the images that it names."""

    role: ClassVar[str] = "images"


class FileSource(Source, name="files"):
    """An ImageFolder tree, Parquet files, an .npz archive, or a CSV or list file of paths and labels."""

    path: ImageFiles
    """A file, a folder or a glob."""
    image: str | None = None
    """The column or array of images, if its name is not a usual one."""
    label: str | None = None
    """The column or array of labels, likewise."""
    text: str | None = None
    """The column of texts, likewise. Only cross-modal retrieval reads it."""
    folder: Files | None = None
    """What a CSV file's paths are relative to. By default the file itself."""
    mean: Mean = None
    """The mean with which an .npz archive's images were normalised, to undo it."""
    std: Std = None
    """The standard deviation, likewise."""

    def open(self, fetcher: Fetcher) -> Reader:
        return _open(self, fetcher.fetch(self.path), self.folder and fetcher.fetch(self.folder))


@functools.lru_cache(maxsize=8)  # A fetched path is named after its contents, so it cannot go stale.
def _open(source: FileSource, path: Path, folder: Path | None) -> Reader:
    root, names = path.parent, [path.name]
    if path.is_dir():
        root, skip = path, len(str(path)) + 1
        names = sorted(f"{where}/{name}"[skip:] for where, _, files in os.walk(path) for name in files)
    pictures = [name for name in names if "/" in name and listing.is_image(name)]
    # Beside folders of images, any other file is a stray.
    others = [] if len({name.partition("/")[0] for name in pictures}) > 1 else names

    def having(suffix: str) -> list[Path]:
        found = [name for name in others if name.lower().endswith(suffix)]
        return [root / name for name in of_part(found, part_in, source.part)]

    tables, archives = having(".parquet"), having(".npz")
    if archives and not tables:
        if len(archives) > 1:
            raise QuintainError(f"There are {len(archives)} .npz files here. Name one.")
        return NpzReader(archives[0], source.image, source.label, source.part, source.mean, source.std)
    if source.mean or source.std:
        raise QuintainError("`mean` and `std` are for .npz files. A model's normalisation belongs to the victim.")
    if tables:
        return ParquetReader(tables, source.image, source.label, source.text)
    if path.is_file() and path.name.lower().endswith(listing.TABLES):
        return ListedReader(path, folder, source.image, source.label, source.text)
    return FolderReader(root, pictures, source.part)
