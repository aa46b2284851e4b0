"""Tables that list image files. Shipping and reading share this, so they agree on which files a table names."""

import csv
import hashlib
import io
from pathlib import Path

from quintain.core.errors import QuintainError

TABLES = (".csv", ".tsv", ".txt")
IMAGES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm"),
    *(".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
)


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGES)


def read(path: Path) -> list[tuple[int, list[str]]]:
    """The line number and cells of each row that has any, under the separator that best sets image names apart."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise QuintainError(f"{path.name} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error

    def split(text: str, separator: str) -> list[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        return [(reader.line_num, cells) for row in reader if any(cells := [cell.strip() for cell in row])]

    def merit(separator: str) -> tuple[int, int]:
        names = [
            cell for _, cells in split(text[: 2**16], separator) if len(cells) > 1 for cell in cells if is_image(cell)
        ]
        return len(names), -sum(name.count(mark) for name in names for mark in ',;\t|"')

    try:
        return split(text, max(",;\t| ", key=merit))
    except csv.Error as error:
        raise QuintainError(f"{path.name} is not a table: {error}.") from error


def portable(cell: str) -> str:
    """A listed path with forward slashes, however the table's author wrote it."""
    return cell.replace("\\", "/")


def shipped_name(cell: str) -> str:
    """Where a listed file lies beside its table once shipped. The cell itself may be absolute, or lead upwards."""
    return "listed/" + hashlib.sha256(portable(cell).encode()).hexdigest()[:32]
