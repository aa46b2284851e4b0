"""Tables that list image files. Shipping and reading share this, so they agree on which files a table names."""

import hashlib
from pathlib import Path

from quintain.core import delimited

TABLES = (".csv", ".tsv", ".txt")
IMAGES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm"),
    *(".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
)


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGES)


def read(path: Path) -> list[delimited.Row]:
    """A table's rows, under the separator that best sets image names apart."""
    text = delimited.read_text(path)

    def merit(separator: str) -> tuple[int, int]:
        rows = (delimited.cells_of(line, separator) for line in text[: 2**16].split("\n"))
        names = [cell for cells in rows if len(cells) > 1 for cell in cells if is_image(cell)]
        return len(names), -sum(name.count(mark) for name in names for mark in delimited.SEPARATORS + '"')

    return delimited.rows_of(path.name, text, max(delimited.SEPARATORS + " ", key=merit))


def portable(cell: str) -> str:
    """A listed path with forward slashes, however the table's author wrote it."""
    return cell.replace("\\", "/")


def shipped_name(cell: str) -> str:
    """Where a listed file lies beside its table once shipped. The cell itself may be absolute, or lead upwards."""
    return "listed/" + hashlib.sha256(portable(cell).encode()).hexdigest()[:32]
