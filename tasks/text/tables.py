"""Records from CSV, TSV, JSON Lines and Parquet files, as people save them."""

import io
import itertools
import json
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
_TITLE_ROWS = 50


def key(name: object) -> str:
    return str(name).strip().casefold()


def read_text(path: Path, encoding: str) -> str:
    return delimited.read_text(path, encoding, "Save it as UTF-8, or set `encoding`, such as gb18030 or utf-16.")


def records(path: Path, encoding: str, column: str) -> Iterator[Record]:
    """The records that hold anything. The header of a delimited file is the first row that names `column`."""
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsx"):
        raise QuintainError(f"{path.name} is a workbook. Save its sheet as 'CSV UTF-8'.")
    if suffix in _PARQUET:
        found = _parquet(path)
    elif suffix in _JSON:
        found = _json(path.name, read_text(path, encoding))
    else:
        found = _delimited(path.name, read_text(path, encoding), key(column))
    for place, values in found:
        if not isinstance(values, dict):
            raise QuintainError(f"{place} should be an object with the key '{column}'.")
        if any(value not in (None, "") for value in values.values()):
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


def _header(name: str, text: str, column: str) -> tuple[int, str, list[str]]:
    """The header's line from 0, the separator, and the columns."""
    lines = list(itertools.islice(io.StringIO(text), _TITLE_ROWS))
    for (index, line), separator in itertools.product(enumerate(lines), delimited.SEPARATORS):
        names = [key(cell) for cell in delimited.cells_of(line, separator)]
        if column in names and sum(map(bool, names)) > 1:
            return index, separator, names[: max(at for at, each in enumerate(names, 1) if each)]
    first = next((line.strip()[:80] for line in lines if line.strip()), "")
    raise QuintainError(f"{name} has no header with the column '{column}'. Set `text`; the file begins: {first}")


def _delimited(name: str, text: str, column: str) -> Iterator[tuple[str, Any]]:
    index, separator, names = _header(name, text, column)
    if twice := [each for each in names if each and names.count(each) > 1]:
        raise QuintainError(f"{name} has two columns named '{twice[0]}'. Rename one.")
    body = "\n" * (index + 1) + "".join(text.split("\n", index + 1)[index + 1 :])
    for number, cells in delimited.rows_of(name, body, separator):
        if any(cell for column, cell in itertools.zip_longest(names, cells) if column is None):
            raise QuintainError(
                f"{name}, line {number} has more cells than the header. Quote a text that holds {separator!r}."
            )
        if [key(cell) for cell in cells[: len(names)]] != names:
            yield f"{name}, line {number}", dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))
