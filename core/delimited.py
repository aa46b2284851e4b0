"""Delimited text, such as CSV and TSV, as people save it."""

import csv
import io
from pathlib import Path

from quintain.core.errors import QuintainError

SEPARATORS = ",\t;|"

Row = tuple[int, list[str]]
"""A line's number and its cells."""


def read_text(path: Path, encoding: str = "utf-8", way_out: str = "Save it as 'CSV UTF-8'.") -> str:
    try:
        return path.read_text(encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise QuintainError(f"{path.name} is not {encoding} text. {way_out}") from error


def cells_of(line: str, separator: str) -> list[str]:
    """One line's cells, for telling which separator a file has. No quote is an error."""
    reader = csv.reader([line[: 2**16]], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]


def rows_of(name: str, text: str, separator: str, quote: str | None = '"') -> list[Row]:
    """The rows that hold anything."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, quotechar=quote, skipinitialspace=True, strict=True)
    try:
        return [(reader.line_num, cells) for row in reader if any(cells := [cell.strip() for cell in row])]
    except csv.Error as error:
        if quote and separator in "\t ":  # Most programs write these with quotes as plain text.
            return rows_of(name, text, separator, None)
        problem = f"{name}, line {reader.line_num}: {error}. A quote inside a quoted text must be doubled."
        raise QuintainError(problem) from error
