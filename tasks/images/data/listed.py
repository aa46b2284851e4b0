"""CSV files of paths and labels, and list files whose rows read `path 0 1 0 …`."""

import hashlib
import re
from pathlib import Path

import numpy as np

from quintain.core import listing
from quintain.core.delimited import Row
from quintain.core.errors import QuintainError
from quintain.core.steps import Array
from quintain.tasks.images.data.finding import Find
from quintain.tasks.images.data.loose import LooseReader
from quintain.tasks.images.data.parts import PARTS, of_part
from quintain.tasks.images.data.source import IMAGE_COLUMNS, LABEL_COLUMNS, TEXT_COLUMNS, pick_column

_NUMBER = re.compile(r"[+-]?\d{1,9}([.,]\d+)?([eE][+-]?\d{1,2})?")
_PATH_HEADING = re.compile(r"(?i)path|file|image|img|photo|picture|name")
_MISSING = {"", "nan", "na", "n/a", "#n/a", "null"}

_Rows = list[Row]


class ListedReader(LooseReader):
    def __init__(
        self, table: Path, find: Find, image: str | None, label: str | None, text: str | None, part: str | None
    ) -> None:
        self._where = table.name
        self.table = hashlib.sha256(table.read_bytes()).hexdigest()
        header, body = _layout(table, find)
        paths = header if image else _paths(header, body, find)
        image = paths[0] if len(paths) == 1 else pick_column("image", image, paths, IMAGE_COLUMNS, table.name)
        if (place := _column_of_parts(header, body)) is not None and header[place] != label:
            body = of_part(body, lambda row: PARTS[row[1][place].lower()], part)
            header[place] = ""
        self.names = [cells[header.index(image)] for _, cells in body]
        found = [find(name) for name in self.names]
        for (line, cells), name, path in zip(body, self.names, found, strict=True):
            if not name or any(cells[len(header) :]):
                raise QuintainError(f"Line {line} of {table.name} does not fit the columns {', '.join(header)}.")
            if not path:
                raise QuintainError(
                    f"Line {line} of {table.name} names {name}, which is not there, or is there twice. "
                    "Paths are relative to the table, or to `folder`."
                )
        super().__init__(list(filter(None, found)))

        others = [name for name in header if name not in ("", image)]
        self._texts = None
        if text or any(name.casefold() in TEXT_COLUMNS for name in others[len(others) == 1 :]):
            text = pick_column("text", text, others, TEXT_COLUMNS, table.name)
            self._texts = np.array([cells[header.index(text)] for _, cells in body], object)
        flags = [at for at, name in enumerate(header) if name in others and name != text]
        usual = label or any(name.casefold() in LABEL_COLUMNS for name in others)
        if not usual and len(flags) > 1 and all(_number(body[0][1][at]) in (0, 1) for at in flags):
            self._read_flags(body, flags)
            self.classes = tuple(header[at] for at in flags) if _PATH_HEADING.search(image) else None
        else:
            named = [name for name, cell in zip(header, body[0][1], strict=False) if cell and _number(cell) is None]
            if not label and named == ["1", "2"]:  # No header: a path, a class's name, and numbers such as a box.
                label = "2"
            label = pick_column("label", label, others, LABEL_COLUMNS, table.name)
            if header.count(label) > 1:
                raise QuintainError(f"{table.name} has two columns called '{label}'. Rename one.")
            self._read_labels(body, header.index(label))

    def _read_labels(self, body: _Rows, place: int) -> None:
        values = [cells[place] for _, cells in body]
        for (line, _), value in zip(body, values, strict=True):
            if value.lower() in _MISSING or (_number(value) or 0) % 1:
                raise QuintainError(
                    f"Line {line} of {self._where} has the label '{value}', which is neither a whole number nor a name."
                )
        numbers = [number for number in map(_number, values) if number is not None]
        if len(values) > len(numbers) > 0.75 * len(values):
            line, value = next((line, cells[place]) for line, cells in body if _number(cells[place]) is None)
            raise QuintainError(f"Line {line} of {self._where} has the label '{value}' among numbers.")
        self.set_labels(np.array(numbers if len(numbers) == len(values) else values), self._where)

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
                        f"Line {line} of {self._where} should have a 0 or a 1 for each of {len(places)} classes."
                    )
            order.append(known[row])
        self.set_label_sets(np.array(distinct, bool)[order])

    def texts(self) -> Array:
        return super().texts() if self._texts is None else self._texts


def lists_images(table: Path, find: Find) -> bool:
    """Whether a file that lies among images labels them. Without a header, `1 a.png` may merely number them."""
    try:
        header, body = _layout(table, find)
    except QuintainError:
        return False
    columns = slice(1 if header[0] == "1" else None)
    return 2 * sum(any(map(find, cells[columns])) for _, cells in body) >= len(body)


def _paths(header: list[str], body: _Rows, find: Find) -> list[str]:
    """The columns of file names. Labels can pass for numbered files, but name fewer of them than the ids do."""
    if suffixed := [name for name, cell in zip(header, body[0][1], strict=False) if listing.is_image(cell)]:
        return suffixed
    counts = [len({find(cells[place]) for _, cells in body} - {None}) for place in range(len(header))]
    best = [name for name, count in zip(header, counts, strict=True) if count == max(counts)]
    return [name for name in best if name.casefold() not in LABEL_COLUMNS] or best


def _column_of_parts(header: list[str], body: _Rows) -> int | None:
    """The place of a column that says `train` or `test` in every row."""
    for place in range(len(header)):
        if all(cells[place].lower() in PARTS for _, cells in body):
            return None if header[place].casefold() in LABEL_COLUMNS else place
    return None


def _layout(table: Path, find: Find) -> tuple[list[str], _Rows]:
    """The columns' names, and the rows below them."""
    rows = listing.read(table, find)
    wide = [(index, cells) for index, (_, cells) in enumerate(rows) if len(cells) > 1]
    starts = (index for test in (listing.is_image, find) for index, cells in wide if any(map(test, cells)))
    if (start := next(starts, None)) is None:
        raise QuintainError(
            f"{table.name} has no row with both the name of an image file and a label. "
            "If it has names without a suffix, set `folder` to where the images are."
        )
    while start and _shape(rows[start - 1][1]) == _shape(rows[start][1]):
        start -= 1  # A row whose image is missing is no header.
    first, above = rows[start][1], rows[start - 1][1] if start else []
    # Between spaces a title falls into cells too, but seldom into as many as a row has.
    spaced = all(_number(cell) in (0, 1) for cell in first[1:] if cell) and sum(map(bool, first)) > 2
    named = sum(map(bool, above)) > 1 and not (spaced and sum(map(bool, above)) != sum(map(bool, first)))
    header = above if named else [str(place + 1) if cell else "" for place, cell in enumerate(first)]
    body = [(line, cells + [""] * (len(header) - len(cells))) for line, cells in rows[start:] if cells != header]
    return header, body


def _shape(cells: list[str]) -> list[str]:
    return [re.sub(r"\d+", "0", cell) for cell in cells]


def _number(cell: str) -> float | None:
    return float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else None
