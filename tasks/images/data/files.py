"""Data in the user's own files."""

import functools
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field

from quintain.core import listing
from quintain.core.errors import QuintainError
from quintain.core.files import Fetcher, ImageFiles
from quintain.core.folders import Folder
from quintain.tasks.images.data import finding
from quintain.tasks.images.data.folder import open_folder
from quintain.tasks.images.data.listed import ListedReader
from quintain.tasks.images.data.npz import NpzReader
from quintain.tasks.images.data.parquet import ParquetReader
from quintain.tasks.images.data.parts import of_part, part_in
from quintain.tasks.images.data.source import Reader, Source
from quintain.tasks.images.data.split import Mean, Std

_Column = Annotated[str, Field(coerce_numbers_to_str=True)] | None
"""A column's name, or its place from 1 in a table without a header."""


class FileSource(Source, name="files"):
    """An ImageFolder tree, Parquet files, an .npz archive, or a CSV or list file of paths and labels."""

    path: ImageFiles
    """A file, a folder or a glob."""
    image: _Column = None
    """The column or array of images, if its name is not a usual one."""
    label: _Column = None
    """The column or array of labels, likewise."""
    text: _Column = None
    """The column of texts, likewise. Only cross-modal retrieval reads it."""
    folder: ImageFiles | None = None
    """What a CSV file's paths are relative to. By default the file itself."""
    first_label: Literal[0, 1] = 0
    """The number that the source gives to the victim's first class."""
    mean: Mean = None
    """The mean with which an .npz archive's images were normalised, to undo it."""
    std: Std = None
    """The standard deviation, likewise."""

    def open(self, fetcher: Fetcher) -> Reader:
        settings = self.model_copy(update={"path": None, "folder": None})  # Steps differ in their keys.
        return _open(settings, self.path.folder(fetcher), self.folder and self.folder.folder(fetcher))

    def keyed(self, key: str) -> Self:
        return self.model_copy(update={"path": self.path.keyed(key), "folder": self.folder and self.folder.keyed(key)})


@functools.lru_cache(maxsize=8)
def _open(source: FileSource, files: Folder, folder: Folder | None) -> Reader:
    reader = _reader(source, files, folder)
    if source.first_label:
        if not reader.numbered or reader.classes or reader.sets is not None or reader.labels.min(initial=1) < 1:
            raise QuintainError("`first_label: 1` is for labels that are bare numbers, none of which is 0.")
        reader.labels = reader.labels - 1
    return reader


def _reader(source: FileSource, files: Folder, folder: Folder | None) -> Reader:
    path, root = files.path, files.root
    others = [] if listing.in_several_folders(files.names) else files.names

    def having(suffix: str) -> list[Path]:
        found = [name for name in others if name.lower().endswith(suffix)]
        return [root / name for name in of_part(found, part_in, source.part)]

    def open_table(table: Path, find: finding.Find) -> Reader:
        return ListedReader(table, find, source.image, source.label, source.text, source.part)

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
        return open_table(path, finding.for_table(files, folder))
    return open_folder(files, source.part, open_table)
