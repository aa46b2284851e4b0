"""Records from CSV, TSV, JSON Lines and Parquet files, as people save them."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from quintain.core import delimited
from quintain.core.errors import QuintainError

Record = tuple[str, dict[str, Any]]
"""Where a record stands in its file, and its values by `key`."""

_PARQUET, _JSON = (".parquet", ".pq"), (".jsonl", ".ndjson", ".json")
SUFFIXES = (*_PARQUET, *_JSON, ".csv", ".tsv")
_TITLE_ROWS, _SURVEYED_ROWS = 50, 1000


def key(name: object) -> str:
    return str(name).strip().casefold()


def read_text(path: Path, encoding: str) -> str:
    return delimited.read_text(path, encoding, "Save it as UTF-8, or set `encoding`, such as gb18030 or utf-16.")


def records(path: Path, encoding: str, column: str, label: str = "label") -> Iterator[Record]:
    """The records that hold anything. The header of a delimited file is the first row that names `column`.

    A file of two columns needs none: they are called `column` and `label`.
    """
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsx"):
        raise QuintainError(f"{path.name} is a workbook. Save its sheet as 'CSV UTF-8'.")
    if suffix in _PARQUET:
        found = _parquet(path)
    elif suffix in _JSON:
        found = _json(path.name, read_text(path, encoding))
    else:
        found = _delimited(path.name, read_text(path, encoding), key(column), key(label))
    for place, values in found:
        if not isinstance(values, dict):
            raise QuintainError(f"{place} should be an object with the key '{column}'.")
        if any(value is not None and value != "" for value in values.values()):
            yield place, {key(name): value for name, value in values.items()}


def _parquet(path: Path) -> Iterator[tuple[str, Any]]:
    try:
        rows = pq.read_table(path).to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise QuintainError(f"{path.name} is not a Parquet file: {error}") from error
    return ((f"{path.name}, row {number}", row) for number, row in enumerate(rows, 1))


def _json(name: str, text: str) -> Iterator[tuple[str, Any]]:
    whole = text.lstrip().startswith("[")
    for number, line in enumerate([text] if whole else text.split("\n"), 1):
        try:
            value = json.loads(line) if line.strip() else {}
        except json.JSONDecodeError as error:
            raise QuintainError(f"{name}, line {number + error.lineno - 1} is not JSON: {error.msg}.") from error
        if whole:
            yield from ((f"{name}, record {index}", item) for index, item in enumerate(value, 1))
        else:
            yield f"{name}, line {number}", value


def _header(lines: list[str], column: str) -> tuple[int, str, list[str]] | None:
    """The number of lines up to the header's end, the separator, and the columns."""
    for (number, line), separator in itertools.product(enumerate(lines[:_TITLE_ROWS], 1), delimited.SEPARATORS):
        names = [key(cell) for cell in delimited.cells_of(line, separator)]
        if column in names and sum(map(bool, names)) > 1:
            return number, separator, names[: max(at for at, each in enumerate(names, 1) if each)]
    return None


def _no_header(lines: list[str], column: str, label: str) -> tuple[int, str, list[str]] | None:
    """As `_header`, for lines of a text and a label. The first line's label must be a number or recur."""
    lines = [line for line in lines if line.strip()][:_SURVEYED_ROWS]
    for separator in sorted(delimited.SEPARATORS, key=lambda each: each != "\t"):
        rows = [line.split("\t") if separator == "\t" else delimited.cells_of(line, separator) for line in lines]
        if not rows or len(rows[0]) != 2 or 2 * len(pairs := [row for row in rows if len(row) == 2]) <= len(rows):
            continue
        columns = [[key(cell) for cell in cells] for cells in zip(*pairs, strict=True)]
        labels = min(columns, key=lambda cells: (len(set(cells)), sum(map(len, cells))))
        if labels[0] in labels[1:] or labels[0].lstrip("+-").isdecimal():
            return 0, separator, [label, column] if labels is columns[0] else [column, label]
    return None


def _delimited(name: str, text: str, column: str, label: str) -> Iterator[tuple[str, Any]]:
    lines = text.split("\n")
    if not (layout := _header(lines, column) or _no_header(lines, column, label)):
        first = next((line.strip()[:80] for line in lines if line.strip()), "")
        raise QuintainError(
            f"{name} has no header with the column '{column}'. Add a line that names the columns, or set `text` "
            f"to the name that it has. The file begins: {first}"
        )
    above, separator, names = layout
    if twice := [each for each in names if each and names.count(each) > 1]:
        raise QuintainError(f"{name} has two columns named '{twice[0]}'. Rename one.")
    # Blanks at a text's edges belong to it, unless the file pads its cells.
    header = lines[above - 1].split(separator) if above else ()
    spaced_quote = re.search(f'(?m)^[^"\\n]*{re.escape(separator)} +"', text) if separator != "\t" else None
    padded = bool(spaced_quote) or any(cell != cell.strip() for cell in header)
    for number, cells in delimited.rows_of(name, "\n" * above + "\n".join(lines[above:]), separator, padded):
        if any(map(str.strip, cells[len(names) :])):
            raise QuintainError(
                f"{name}, line {number} has more cells than there are columns. Quote a text that holds {separator!r}."
            )
        if [key(cell) for cell in cells[: len(names)]] != names:
            yield f"{name}, line {number}", dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))
