"""CSV files of paths and labels, and list files whose rows read `path 0 1 0 …`."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from quintain.core import listing
from quintain.core.errors import QuintainError
from quintain.core.steps import Array
from quintain.tasks.images.data.source import IMAGE_COLUMNS, LABEL_COLUMNS, TEXT_COLUMNS, EncodedReader, pick_column

_NUMBER = re.compile(r"[+-]?\d{1,9}([.,]\d+)?([eE][+-]?\d{1,2})?")
_PATH_HEADING = re.compile(r"(?i)path|file|image|img|photo|picture|name")
_MISSING = {"", "nan", "na", "n/a", "#n/a", "null"}

_Rows = list[tuple[int, list[str]]]


class ListedReader(EncodedReader):
    def __init__(
        self, table: Path, folder: Path | None, image: str | None, label: str | None, text: str | None = None
    ) -> None:
        self.table, self.folder = table, folder
        header, body = _layout(table)
        paths = [name for name, cell in zip(header, body[0][1], strict=False) if listing.is_image(cell)]
        image = pick_column("image", image, header if image else paths, IMAGE_COLUMNS, table.name)
        self.names = [cells[header.index(image)] for _, cells in body]
        for (line, cells), name in zip(body, self.names, strict=True):
            if not listing.is_image(name) or any(cells[len(header) :]):
                raise QuintainError(f"Line {line} of {table.name} does not fit the columns {', '.join(header)}.")

        others = [name for name in header if name not in ("", image)]
        self._texts = None
        if text or any(name.casefold() in TEXT_COLUMNS for name in others[len(others) == 1 :]):
            text = pick_column("text", text, others, TEXT_COLUMNS, table.name)
            self._texts = np.array([cells[header.index(text)] for _, cells in body], object)
        flags = [place for place, name in enumerate(header) if name in others and name != text]
        usual = label or any(name.casefold() in LABEL_COLUMNS for name in others)
        if not usual and len(flags) > 1 and all(_number(body[0][1][place]) in (0, 1) for place in flags):
            self._read_flags(body, flags)
            self.classes = tuple(header[place] for place in flags) if _PATH_HEADING.search(image) else None
        else:
            label = pick_column("label", label, others, LABEL_COLUMNS, table.name)
            if header.count(label) > 1:
                raise QuintainError(f"{table.name} has two columns called '{label}'. Rename one.")
            self._read_labels(body, header.index(label))

        for (line, _), name in zip(body, self.names, strict=True):
            if not self._path(name).is_file():
                raise QuintainError(
                    f"Line {line} of {table.name} names {name}, which is not there. "
                    "Paths are relative to the table, or to `folder`."
                )

    def _read_labels(self, body: _Rows, place: int) -> None:
        values = [cells[place] for _, cells in body]
        for (line, _), value in zip(body, values, strict=True):
            if value.lower() in _MISSING or (_number(value) or 0) % 1:
                raise QuintainError(
                    f"Line {line} of {self.table.name} has the label '{value}', "
                    "which is neither a whole number nor a name."
                )
        numbers = [number for number in map(_number, values) if number is not None]
        self.set_labels(np.array(numbers if len(numbers) == len(values) else values), self.table.name)

    def _read_flags(self, body: _Rows, places: list[int]) -> None:
        """A 0 or a 1 for each class. Rows repeat, so each distinct one is read once."""
        known: dict[tuple[str, ...], int] = {}
        distinct: list[list[float | None]] = []
        order = []
        for line, cells in body:
            row = tuple(map(cells.__getitem__, places))
            if row not in known:
                known[row] = len(distinct)
                distinct.append(list(map(_number, row)))
                if not set(distinct[-1]) <= {0, 1}:
                    raise QuintainError(
                        f"Line {line} of {self.table.name} should have a 0 or a 1 for each of {len(places)} classes."
                    )
            order.append(known[row])
        self.set_label_sets(np.array(distinct, bool)[order])

    def texts(self) -> Array:
        return super().texts() if self._texts is None else self._texts

    def _path(self, name: str) -> Path:
        inside = Path(listing.portable(name))
        if self.folder and not inside.is_absolute() and ".." not in inside.parts:
            return self.folder / inside
        return self.table.parent / listing.shipped_name(name)

    def files(self, rows: Sequence[int]) -> Iterator[tuple[Path, str]]:
        return ((self._path(self.names[row]), self.names[row]) for row in rows)


def _layout(table: Path) -> tuple[list[str], _Rows]:
    """The columns' names, and the rows below them."""
    rows = listing.read(table)
    start = next((i for i, (_, cells) in enumerate(rows) if len(cells) > 1 and any(map(listing.is_image, cells))), None)
    if start is None:
        raise QuintainError(f"{table.name} has no row with both the name of an image file and a label.")
    first, above = rows[start][1], rows[start - 1][1] if start else []
    # Between spaces a title falls into cells too, but seldom into as many as a row has.
    spaced = all(_number(cell) in (0, 1) for cell in first[1:] if cell) and sum(map(bool, first)) > 2
    named = sum(map(bool, above)) > 1 and not (spaced and sum(map(bool, above)) != sum(map(bool, first)))
    header = above if named else [str(place + 1) if cell else "" for place, cell in enumerate(first)]
    body = [(line, cells + [""] * (len(header) - len(cells))) for line, cells in rows[start:] if cells != header]
    return header, body


def _number(cell: str) -> float | None:
    return float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else None
