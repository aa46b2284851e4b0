"""Parquet files in the Hugging Face layout."""

import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from quintain.core.errors import QuintainError, suggest
from quintain.tasks.images.source import Reader, decode


class ParquetReader(Reader):
    def __init__(self, paths: list[Path], image: str, label: str) -> None:
        self.column = image
        self.groups: list[tuple[Path, int, int, int]] = []  # file, row group, first row in it, rows
        columns = []
        for path in paths:
            try:
                file = pq.ParquetFile(path)
            except pa.ArrowInvalid as error:
                raise QuintainError(f"{path.name} is not a Parquet file.") from error
            for name in (image, label):
                if name not in file.schema_arrow.names:
                    raise QuintainError(f"{path.name} has no column '{name}'. {suggest(name, file.schema_arrow.names)}")
            columns.extend(file.read([label])[label].chunks)
            first = 0
            for group in range(file.num_row_groups):
                rows = file.metadata.row_group(group).num_rows
                self.groups.append((path, group, first, rows))
                first += rows
        labels = pa.chunked_array(columns, file.schema_arrow.field(label).type)
        if labels.null_count or not pa.types.is_integer(labels.type):
            raise QuintainError(f"The column '{label}' must hold an integer in every row.")
        self.labels = labels.to_numpy().astype(np.int64)
        info = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        names = info.get("info", {}).get("features", {}).get(label, {}).get("names")
        self.classes = tuple(names) if names else None

    def images(self, rows: Sequence[int]) -> Iterator[Image.Image]:
        wanted = np.asarray(rows)
        start = 0
        for path, group, first, count in self.groups:
            inside = wanted[(wanted >= start) & (wanted < start + count)] - start
            start += count
            if not len(inside):
                continue
            file = pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
            seen = 0
            for batch in file.iter_batches(256, [group], [self.column], use_threads=False):
                for row in inside[(inside >= seen) & (inside < seen + len(batch))]:
                    cell = batch[0][row - seen].as_py()
                    encoded = cell["bytes"] if isinstance(cell, dict) else cell
                    yield decode(io.BytesIO(encoded or b""), f"in row {first + row} of {path.name}")
                seen += len(batch)
                if seen > inside[-1]:
                    break
