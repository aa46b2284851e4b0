"""CSV files of paths and labels."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from quintain.core import listing
from quintain.core.errors import QuintainError
from quintain.tasks.images.source import IMAGE_COLUMNS, LABEL_COLUMNS, EncodedReader, pick_column

_NUMBER = re.compile(r"[+-]?\d{1,9}([.,]\d+)?([eE][+-]?\d{1,2})?")
_MISSING = {"", "nan", "na", "n/a", "#n/a", "null"}


class ListedReader(EncodedReader):
    def __init__(self, table: Path, folder: Path | None, image: str | None, label: str | None) -> None:
        self.table, self.folder = table, folder
        rows = listing.read(table)
        start = next(
            (i for i, (_, cells) in enumerate(rows) if len(cells) > 1 and any(map(listing.is_image, cells))), None
        )
        if start is None:
            raise QuintainError(f"{table.name} has no row with both the name of an image file and a label.")
        first = rows[start][1]
        above = rows[start - 1][1] if start else []
        header = (
            above if sum(map(bool, above)) > 1 else [str(place + 1) if cell else "" for place, cell in enumerate(first)]
        )
        body = [(line, cells + [""] * (len(header) - len(cells))) for line, cells in rows[start:] if cells != header]

        paths = [name for name, cell in zip(header, body[0][1], strict=False) if listing.is_image(cell)]
        image = pick_column("image", image, header if image else paths, IMAGE_COLUMNS, table.name)
        label = pick_column(
            "label", label, [name for name in header if name not in ("", image)], LABEL_COLUMNS, table.name
        )
        if header.count(label) > 1:
            raise QuintainError(f"{table.name} has two columns called '{label}'. Rename one.")
        self.names = [cells[header.index(image)] for _, cells in body]
        values = [cells[header.index(label)] for _, cells in body]

        for (line, cells), name, value in zip(body, self.names, values, strict=True):
            where = f"Line {line} of {table.name}"
            if not listing.is_image(name) or any(cells[len(header) :]):
                raise QuintainError(f"{where} does not fit the columns {', '.join(header)}.")
            if value.lower() in _MISSING or (_number(value) or 0) % 1:
                raise QuintainError(f"{where} has the label '{value}', which is neither a whole number nor a name.")
            if not self._path(name).is_file():
                raise QuintainError(
                    f"{where} names {name}, which is not there. Paths are relative to the table, or to `folder`."
                )
        numbers = [number for number in map(_number, values) if number is not None]
        self.set_labels(np.array(numbers if len(numbers) == len(values) else values), table.name)

    def _path(self, name: str) -> Path:
        inside = Path(listing.portable(name))
        if self.folder and not inside.is_absolute() and ".." not in inside.parts:
            return self.folder / inside
        return self.table.parent / listing.shipped_name(name)

    def files(self, rows: Sequence[int]) -> Iterator[tuple[Path, str]]:
        return ((self._path(self.names[row]), self.names[row]) for row in rows)


def _number(cell: str) -> float | None:
    return float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else None
