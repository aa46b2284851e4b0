"""Unlabelled images in files or in Parquet tables."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from quintain.core import listing
from quintain.core.errors import QuintainError
from quintain.core.steps import Array
from quintain.tasks.images.data.source import IMAGE_COLUMNS, pick_column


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
        self._groups: list[tuple[Path, str, int, range, int]] = []
        photos: list[str] = []
        for path in paths:
            try:
                file = pq.ParquetFile(path)
            except (pa.ArrowInvalid, OSError) as error:
                raise QuintainError(f"{path.name} is not a Parquet file, or is damaged.") from error
            names, offset = file.schema_arrow.names, len(photos)
            column = pick_column("image", image, names, IMAGE_COLUMNS, path.name)
            start = offset
            for index in range(file.num_row_groups):
                rows = range(start, start + file.metadata.row_group(index).num_rows)
                self._groups.append((path, column, index, rows, offset))
                start = rows.stop
            values = [None] * (start - offset)
            if photo or "photo" in map(str.casefold, names):
                values = file.read([pick_column("photo", photo or "photo", names, (), path.name)])[0].to_pylist()
            photos += [f"row {offset + i:012}" if value is None else f"photo {value}" for i, value in enumerate(values)]
        self.photos = np.unique(photos, return_inverse=True)[1]

    def read(self, rows: Sequence[int]) -> Iterator[tuple[bytes, str]]:
        wanted = set(rows)
        for path, column, index, held, offset in self._groups:
            if not (here := wanted.intersection(held)):
                continue
            batches = pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False).iter_batches(64, [index], [column])
            cells = (cell for batch in batches for cell in batch[0])
            for row, cell in zip(range(held.start, max(here) + 1), cells, strict=False):
                if row in here:
                    value, name = cell.as_py(), f"in row {row - offset} of {path.name}"
                    encoded = value.get("bytes") if isinstance(value, dict) else value
                    if not isinstance(encoded, bytes):
                        raise QuintainError(f"The column '{column}' holds no encoded image {name}.")
                    yield encoded, name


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
