"""Tables that list image files. Shipping and reading share this, so they agree on which files a table names."""

import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from quintain.core import delimited

TABLES = (".csv", ".tsv", ".txt")
IMAGES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm"),
    *(".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
)

type Find[Image] = Callable[[str], Image | None]
"""From a cell to the image file that it names, if there is one."""


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGES)


def in_several_folders(names: Iterable[str]) -> bool:
    """Whether images lie in several of a folder's folders. Beside those, a Parquet or .npz file is a stray."""
    return len({name.partition("/")[0] for name in names if "/" in name and is_image(name)}) > 1


def read(path: Path, find: Find[object]) -> list[delimited.Row]:
    """A table's rows, under the separator that best sets image names apart."""
    text = delimited.read_text(path)

    def merit(separator: str) -> tuple[int, int]:
        rows = [cells for line in text[: 2**16].split("\n") if len(cells := delimited.cells_of(line, separator)) > 1]
        names = [name for cells in rows for name in [cell for cell in cells if is_image(cell) or find(cell)][:1]]
        return len(names), -sum(name.count(mark) for name in names for mark in delimited.SEPARATORS + '"')

    separator = max(delimited.SEPARATORS + " ", key=merit)
    rows = delimited.rows_of(path.name, text, separator)
    return [(line, _rejoined(cells, find)) for line, cells in rows] if separator == " " else rows


def _rejoined(cells: list[str], find: Find[object]) -> list[str]:
    """The cells of a line that was split at spaces, with a file's name and a class's name made whole again."""
    end = next((place for place, cell in enumerate(cells, 1) if is_image(cell)), 0)
    if not end:
        return cells
    start = next((start for start in range(end) if find(" ".join(cells[start:end]))), 0) if end > 1 else 0
    rest = [cell for cell in cells[end:] if cell]
    is_name = len(rest) > 1 and all(cell[0].isalpha() for cell in rest)
    return [*cells[:start], " ".join(cells[start:end]), *([" ".join(rest)] if is_name else rest)]


def beside(table: Path) -> set[str]:
    """The images that a table names, by their paths from its folder. Its reader reports any that are missing."""

    @functools.cache
    def without_suffix(folder: str) -> Find[str]:
        where = table.parent / folder
        return named(folder + name for name in (os.listdir(where) if os.path.isdir(where) else ()))  # noqa: PTH112, PTH208

    @functools.cache
    def find(cell: str) -> str | None:
        name = portable(cell)
        if is_image(name):
            return name if os.path.isfile(os.path.join(table.parent, name)) else None  # noqa: PTH113, PTH118
        return without_suffix(name[: name.rfind("/") + 1])(name)

    return {name for _, row in read(table, find) for name in map(find, row) if name}


def named(names: Iterable[str]) -> Find[str]:
    """Finds an image by its whole path, or by that without its suffix if only one has it."""
    found: dict[str, str | None] = {}
    for name in filter(is_image, names):
        stem = name.rpartition(".")[0]
        found[name] = name
        if stem and not is_image(stem):
            found[stem] = None if stem in found else name
    return lambda cell: found.get(portable(cell))


def portable(cell: str) -> str:
    """A listed path with forward slashes, however the table's author wrote it."""
    return cell.replace("\\", "/").removeprefix("./")
