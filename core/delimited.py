"""Delimited text, such as CSV and TSV, as people save it."""

import csv
import io
from collections import defaultdict
from pathlib import Path

from quintain.core.errors import QuintainError

SEPARATORS = ",\t;|"

Row = tuple[int, list[str]]
"""The number of a row's first line, and its cells."""


def read_text(path: Path, encoding: str = "utf-8", way_out: str = "Save it as 'CSV UTF-8'.") -> str:
    try:
        return path.read_text(encoding).removeprefix("\ufeff")
    except UnicodeError as error:
        raise QuintainError(f"{path.name} is not {encoding} text. {way_out}") from error


def cells_of(line: str, separator: str) -> list[str]:
    """One line's cells, for telling which separator a file has. No quote is an error."""
    reader = csv.reader([line[: 2**16]], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]


def rows_of(name: str, text: str, separator: str, trim: bool = True) -> list[Row]:
    """The rows that hold anything. Between tabs or spaces, quotes are plain text unless they fit as quotes."""
    try:
        rows = _split(text, separator, trim)
        _check_no_rows_are_joined(rows, text.split("\n"), separator)
    except csv.Error as error:
        if separator not in "\t ":
            raise QuintainError(f"{name}, {error}. A quote in a text must be doubled, and the text quoted.") from error
        lines = (line.split(separator if separator == "\t" else None) for line in text.split("\n"))
        rows = list(enumerate(lines, 1))
    return [(line, [cell.strip() for cell in row] if trim else row) for line, row in rows if any(map(str.strip, row))]


def _split(text: str, separator: str, trim: bool) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=trim, strict=True)
    rows, line = [], 1
    try:
        for row in reader:
            rows.append((line, row))
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: {error}") from error
    return rows


def _check_no_rows_are_joined(rows: list[Row], lines: list[str], separator: str) -> None:
    """Two stray quotes make one cell of all the rows between them. Each of its lines then looks like a row."""
    spans = [(line, row, breaks) for line, row in rows if (breaks := sum(cell.count("\n") for cell in row))]
    seen: dict[int, set[str]] = defaultdict(set)
    for _, row in rows if spans else ():
        for place, cell in enumerate(row):
            seen[place].add(cell.strip())
    for line, row, breaks in spans:
        plain = [each.split(separator) for each in lines[line - 1 : line + breaks] if each.strip()]
        if len(row) > 1 and all(len(cells) == len(row) for cells in plain):
            columns = enumerate(zip(*plain, strict=True))
            if separator == "\t" or any(set(map(str.strip, cells)) <= seen[place] for place, cells in columns):
                raise csv.Error(f"line {line}: a quote opens here that runs over the rows up to line {line + breaks}")
