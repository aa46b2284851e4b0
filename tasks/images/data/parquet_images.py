"""A column of encoded images in Parquet files, read a few rows at a time."""

import bisect
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from quintain.core.errors import QuintainError
from quintain.tasks.images.data.source import IMAGE_COLUMNS, pick_column


@dataclass(frozen=True)
class _RowGroup:
    path: Path
    index: int
    start: int
    """Its first row, counted through all the files."""
    offset: int
    """Its file's first row, counted likewise."""


@dataclass
class _Cursor:
    group: _RowGroup
    batches: Iterator[Any]
    start: int
    cells: Any = ()


@contextlib.contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    try:
        yield pq.ParquetFile(path)
    except (pa.ArrowInvalid, OSError) as error:
        raise QuintainError(f"{path.name} is not a Parquet file, or is damaged.") from error


class ParquetImages:
    def __init__(self, paths: list[Path], image: str | None) -> None:
        self.columns: dict[Path, str] = {}
        self._groups: list[_RowGroup] = []
        self._cursor: _Cursor | None = None
        rows = 0
        for path in paths:
            with open_parquet(path) as file:
                self.columns[path] = pick_column("image", image, file.schema_arrow.names, IMAGE_COLUMNS, path.name)
            offset = rows
            for index in range(file.num_row_groups):
                self._groups.append(_RowGroup(path, index, rows, offset))
                rows += file.metadata.row_group(index).num_rows

    def read(self, rows: Sequence[int]) -> Iterator[tuple[bytes, str]]:
        """The file in each row, and what an error should call it."""
        # A row group can only be read from its start, so the next call goes on from where this one ends.
        cursor, self._cursor = self._cursor, None
        for row in rows:
            group = self._groups[bisect.bisect_right(self._groups, row, key=lambda group: group.start) - 1]
            column, name = self.columns[group.path], f"in row {row - group.offset} of {group.path.name}"
            if cursor is None or cursor.group is not group or row < cursor.start:
                file = pq.ParquetFile(group.path, buffer_size=2**20, pre_buffer=False)
                cursor = _Cursor(group, file.iter_batches(64, [group.index], [column], False), group.start)
            while row >= cursor.start + len(cursor.cells):
                cursor.start += len(cursor.cells)
                cursor.cells = next(cursor.batches)[0]
            cell = cursor.cells[row - cursor.start].as_py()
            encoded = cell.get("bytes") if isinstance(cell, dict) else cell
            if not isinstance(encoded, bytes):
                raise QuintainError(f"The column '{column}' holds no encoded image {name}.")
            yield encoded, name
        self._cursor = cursor
