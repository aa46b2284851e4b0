"""Parquet files in the Hugging Face layout."""

import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from quintain.core.errors import QuintainError
from quintain.core.steps import Array
from quintain.tasks.images.data.parquet_images import ParquetImages, open_parquet
from quintain.tasks.images.data.source import LABEL_COLUMNS, TEXT_COLUMNS, EncodedReader, pick_column

_MAX_LABELS = 10_000


class ParquetReader(EncodedReader):
    def __init__(self, paths: list[Path], image: str | None, label: str | None, text: str | None = None) -> None:
        self._paths, self._text = paths, text
        self._images = ParquetImages(paths, image)
        columns, lists = [], []
        for path, column in self._images.columns.items():
            with open_parquet(path) as file:
                names = [name for name in file.schema_arrow.names if name != column]
                chosen = pick_column("label", label, names, LABEL_COLUMNS, path.name)
                columns.append(self._labels(file, chosen, path))
                if not label and chosen == "label" and "labels" in names and _lists(file.schema_arrow.field("labels")):
                    lists.append(self._labels(file, "labels", path))
        self._take(columns, paths[0].name)
        if len(lists) == len(paths) and self.single:  # One main label beside the full set.
            main, classes = self.labels, self.classes
            self._take(lists, paths[0].name)
            if self.classes == classes:
                self.labels, self.single = main, True
        if self.classes and len(self.present) and self.present.max() >= len(self.classes):
            raise QuintainError(f"{paths[0].name} has the label {self.present.max()} but {len(self.classes)} classes.")

    def _labels(self, file: Any, label: str, path: Path) -> Any:
        column = file.read([label])[label]
        if column.null_count or (pa.types.is_nested(column.type) and not _lists(column)):
            raise QuintainError(f"The column '{label}' of {path.name} must hold one label, or a list, in every row.")
        info = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        feature = info.get("info", {}).get("features", {}).get(label, {})
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        names = tuple(feature.get("names") or ())
        if names and self.classes and names != self.classes:
            raise QuintainError(f"{path.name} numbers its classes differently from the files before it.")
        self.classes = names or self.classes
        return column

    def _take(self, columns: list[Any], where: str) -> None:
        """Take each file's labels, or its lists of numbers, of names, or of a 0 or 1 for every class."""
        values = [(pc.list_flatten(column) if _lists(column) else column).to_numpy() for column in columns]
        if len({(each.dtype.kind == "O", _lists(column)) for each, column in zip(values, columns, strict=True)}) > 1:
            raise QuintainError("Some of the Parquet files have numbers for labels, and others names or lists.")
        self.set_labels(np.concatenate(values), where)
        if not _lists(columns[0]):
            return
        lengths = np.concatenate([pc.list_value_length(column).to_numpy() for column in columns])
        flat = self.labels
        if not len(flat) or flat.min() < 0 or flat.max() >= _MAX_LABELS:
            raise QuintainError(f"The lists of labels in {where} must hold numbers from 0 to {_MAX_LABELS - 1:,}.")
        if self.numbered and flat.max() <= 1 and lengths.min() == lengths.max() > 1:
            self.set_label_sets(flat.reshape(len(lengths), -1) == 1)
        else:
            sets = np.zeros((len(lengths), flat.max() + 1), bool)
            sets[np.repeat(np.arange(len(lengths)), lengths), flat] = True
            self.set_label_sets(sets, flagged=False)

    def texts(self) -> Array:
        parts = []
        for path in self._paths:
            name = pick_column("text", self._text, pq.read_schema(path).names, TEXT_COLUMNS, path.name)
            column = pq.read_table(path, columns=[name])[name]
            if not _lists(column):
                parts += column.cast(pa.string()).fill_null("").to_pylist()
            elif pa.types.is_string(column.type.value_type):  # Several captions, or a text's words.
                parts += [" ".join(filter(None, cell or ())) for cell in column.to_pylist()]
            elif column.null_count or len(pc.unique(pc.list_value_length(column))) > 1:
                raise QuintainError(f"The vectors in the column '{name}' of {path.name} must all have one length.")
            else:
                parts += list(pc.list_flatten(column).to_numpy().astype(np.float32).reshape(len(column), -1))
        return np.array(parts, object if isinstance(parts[0], str) else np.float32)

    def files(self, rows: Sequence[int]) -> Iterator[tuple[IO[bytes], str]]:
        return ((io.BytesIO(encoded), name) for encoded, name in self._images.read(rows))


def _lists(column: Any) -> bool:
    return isinstance(column.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
