"""Parquet files in the Hugging Face layout."""

import bisect
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from quintain.core.errors import QuintainError
from quintain.core.steps import Array
from quintain.tasks.images.source import IMAGE_COLUMNS, LABEL_COLUMNS, EncodedReader, pick_column


@dataclass(frozen=True)
class _Group:
    path: Path
    column: str
    index: int
    start: int
    """Its first row, counted through all the files."""
    offset: int
    """Its file's first row, counted likewise."""


@dataclass
class _Cursor:
    group: _Group
    batches: Iterator[Any]
    start: int
    cells: Any = ()


class ParquetReader(EncodedReader):
    def __init__(self, paths: list[Path], image: str | None, label: str | None) -> None:
        self._groups: list[_Group] = []
        self._cursor: _Cursor | None = None
        columns, rows = [], 0
        for path in paths:
            try:
                file = pq.ParquetFile(path)
                names = file.schema_arrow.names
                column = pick_column("image", image, names, IMAGE_COLUMNS, path.name)
                others = [name for name in names if name != column]
                columns.append(self._labels(file, pick_column("label", label, others, LABEL_COLUMNS, path.name), path))
            except (pa.ArrowInvalid, OSError) as error:
                raise QuintainError(f"{path.name} is not a Parquet file, or is damaged.") from error
            offset = rows
            for index in range(file.num_row_groups):
                self._groups.append(_Group(path, column, index, rows, offset))
                rows += file.metadata.row_group(index).num_rows
        if len({values.dtype.kind == "O" for values in columns}) > 1:
            raise QuintainError("Some of the Parquet files have numbers for labels, and others names.")
        self.set_labels(np.concatenate(columns), paths[0].name)
        if self.classes and len(self.labels) and self.labels.max() >= len(self.classes):
            raise QuintainError(f"{paths[0].name} has the label {self.labels.max()} but {len(self.classes)} classes.")

    def _labels(self, file: Any, label: str, path: Path) -> Array:
        column = file.read([label])[label]
        if column.null_count or pa.types.is_nested(column.type):
            raise QuintainError(f"The column '{label}' of {path.name} must hold one label in every row.")
        values: Array = column.to_numpy()
        info = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        names = tuple(info.get("info", {}).get("features", {}).get(label, {}).get("names") or ())
        if names and self.classes and names != self.classes:
            raise QuintainError(f"{path.name} numbers its classes differently from the files before it.")
        self.classes = names or self.classes
        return values

    def files(self, rows: Sequence[int]) -> Iterator[tuple[IO[bytes], str]]:
        # A row group can only be read from its start, so the next call goes on from where this one ends.
        cursor, self._cursor = self._cursor, None
        for row in rows:
            group = self._groups[bisect.bisect_right(self._groups, row, key=lambda group: group.start) - 1]
            name = f"in row {row - group.offset} of {group.path.name}"
            if cursor is None or cursor.group is not group or row < cursor.start:
                file = pq.ParquetFile(group.path, buffer_size=2**20, pre_buffer=False)
                cursor = _Cursor(group, file.iter_batches(64, [group.index], [group.column], False), group.start)
            while row >= cursor.start + len(cursor.cells):
                cursor.start += len(cursor.cells)
                cursor.cells = next(cursor.batches)[0]
            cell = cursor.cells[row - cursor.start].as_py()
            encoded = cell.get("bytes") if isinstance(cell, dict) else cell
            if not isinstance(encoded, bytes):
                raise QuintainError(f"The column '{group.column}' holds no encoded image {name}.")
            yield io.BytesIO(encoded), name
        self._cursor = cursor
