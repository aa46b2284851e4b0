"""Data in the user's own files."""

import functools
from pathlib import Path

from quintain.core.files import Fetcher, Files
from quintain.tasks.images.folder import FolderReader
from quintain.tasks.images.parquet import ParquetReader
from quintain.tasks.images.source import Reader, Source


class FileSource(Source, name="files"):
    """Parquet files or an ImageFolder tree."""

    path: Files
    """A file, a folder or a glob."""
    image: str = "image"
    """The column of encoded images."""
    label: str = "label"
    """The column of labels."""

    def open(self, fetcher: Fetcher) -> Reader:
        return _open(fetcher.fetch(self.path), self.image, self.label)


@functools.lru_cache(maxsize=8)  # A fetched path is named after its contents, so it cannot go stale.
def _open(root: Path, image: str, label: str) -> Reader:
    paths = [root] if root.is_file() else sorted(path for path in root.rglob("*") if path.is_file())
    tables = [path for path in paths if path.suffix.lower() == ".parquet"]
    return ParquetReader(tables, image, label) if tables else FolderReader(root, paths)
