"""Tables that list image files. Shipping and reading share this, so they agree on which files a table names."""

import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from quintain.core import delimited

TABLES = (".csv", ".tsv", ".txt")
IMAGES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm"),
    *(".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
)

Find = Callable[[str], Path | None]
"""From a cell to the image file that it names, if there is one."""


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGES)


def read(path: Path, find: Find) -> list[delimited.Row]:
    """A table's rows, under the separator that best sets image names apart."""
    text = delimited.read_text(path)

    def merit(separator: str) -> tuple[int, int]:
        rows = [cells for line in text[: 2**16].split("\n") if len(cells := delimited.cells_of(line, separator)) > 1]
        names = [name for cells in rows for name in [cell for cell in cells if is_image(cell) or find(cell)][:1]]
        return len(names), -sum(name.count(mark) for name in names for mark in delimited.SEPARATORS + '"')

    separator = max(delimited.SEPARATORS + " ", key=merit)
    rows = delimited.rows_of(path.name, text, separator)
    return [(line, _rejoined(cells, find)) for line, cells in rows] if separator == " " else rows


def _rejoined(cells: list[str], find: Find) -> list[str]:
    """The cells of a line that was split at spaces, with a file's name and a class's name made whole again."""
    end = next((place for place, cell in enumerate(cells, 1) if is_image(cell)), 0)
    if not end:
        return cells
    start = next((start for start in range(end) if find(" ".join(cells[start:end]))), 0) if end > 1 else 0
    rest = [cell for cell in cells[end:] if cell]
    is_name = len(rest) > 1 and all(cell[0].isalpha() for cell in rest)
    return [*cells[:start], " ".join(cells[start:end]), *([" ".join(rest)] if is_name else rest)]


def beside(table: Path) -> dict[str, Path]:
    """The images that a table names, relative to itself, by their shipped names. Its reader reports any missing."""

    @functools.cache
    def by_stem(folder: Path) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in filter(is_image, os.listdir(folder) if os.path.isdir(folder) else ()):  # noqa: PTH112, PTH208
            found.setdefault(name.rpartition(".")[0], []).append(name)
        return found

    @functools.cache
    def find(cell: str) -> Path | None:
        path = table.parent / portable(cell)
        if is_image(cell):
            return path if os.path.isfile(path) else None  # noqa: PTH113
        names = by_stem(path.parent).get(path.name, []) if cell else []
        return path.with_name(names[0]) if len(names) == 1 else None

    cells = {cell for _, row in read(table, find) for cell in row}
    return {shipped_name(cell): path for cell in cells if (path := find(cell))}


def portable(cell: str) -> str:
    """A listed path with forward slashes, however the table's author wrote it."""
    return cell.replace("\\", "/")


def shipped_name(cell: str) -> str:
    """Where a listed file lies beside its table once shipped. The cell itself may be absolute, or lead upwards."""
    return "listed/" + hashlib.sha256(portable(cell).encode()).hexdigest()[:32]
