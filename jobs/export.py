"""Writing a table for other programs. Users' text stays text in each format."""

import contextlib
import functools
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from quintain.core.work import Json
from quintain.db.history import formatting
from quintain.jobs.planning import sweeps

_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
# An underscore inside a word and brackets that make no link are safe as they are, and read better so.
_MARKDOWN = re.compile(r"[\\`*<>|&~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]")
_LATEX = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "&%$#_{}"},
        **{sign: f"{{{sign}}}" for sign in "[]*"},  # After a row's end, these would be arguments of \\.
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "'": r"\textquotesingle{}",
        "`": r"\textasciigrave{}",
        "≤": r"$\leq$",
        "→": r"$\rightarrow$",
    }
)


def table_of(rows: Sequence[Json], columns: Sequence[str] = ()) -> pa.Table:
    """A column for every key of any row. One that holds mappings, or values of several types, becomes text."""
    arrays = {}
    for key in columns_of(rows) or columns:
        values = [row.get(key) for row in rows]
        kinds = set(map(type, values)) - {type(None)}
        # Arrow would give each mapping the others' keys, and read true as 1 among numbers.
        if dict not in kinds and (len(kinds) < 2 or kinds == {int, float}):
            with contextlib.suppress(pa.ArrowException, OverflowError):
                arrays[key] = pa.array(values)
        if key not in arrays:
            arrays[key] = pa.array([value if value is None else sweeps.text(value) for value in values])
    return pa.table(arrays)


def write_csv(table: pa.Table, path: Path | None) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. Lists are written as JSON."""
    import pyarrow.compute as pc
    import pyarrow.csv

    columns = []
    for column in table.columns:
        if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
            encode = _encoder().encode
            column = pa.array([None if value is None else encode(value) for value in column.to_pylist()], pa.string())
        kind = getattr(column.type, "value_type", column.type)
        if kind in (pa.string(), pa.large_string(), pa.string_view(), pa.binary()):
            column = pc.replace_substring_regex(column.cast(pa.string()), _FORMULA, r"'\1")
        columns.append(column)
    names = [re.sub(_FORMULA, r"'\1", name) for name in table.column_names]
    pyarrow.csv.write_csv(pa.table(columns, names), path or sys.stdout.buffer)


def write_parquet(table: pa.Table, path: Path | None) -> None:
    import pyarrow.parquet

    pyarrow.parquet.write_table(table, path or sys.stdout.buffer)


def as_json(rows: Sequence[Json]) -> str:
    """A number that is not finite becomes null."""
    try:
        return _encoder(allow_nan=False).encode(rows) + "\n"
    except ValueError:
        return as_json(json.loads(_encoder().encode(rows), parse_constant=lambda _: None))


def as_markdown(rows: Sequence[Json]) -> str:
    head, *body = ([_MARKDOWN.sub(r"\\\g<0>", cell) for cell in line] for line in _lines(rows))
    return "".join(f"| {' | '.join(line)} |\n" for line in (head, ["---"] * len(head), *body)) if head else ""


def as_latex(rows: Sequence[Json]) -> str:
    """A `tabular` for the package booktabs."""
    lines = _lines(rows)
    head, *body = (
        re.sub("-(?=-)", "-{}", " & ".join(cell.translate(_LATEX) for cell in line)) + r" \\" for line in lines
    )
    opening = rf"\begin{{tabular}}{{{'l' * max(1, len(lines[0]))}}}"
    return "\n".join([opening, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])


def columns_of(rows: Sequence[Json]) -> list[str]:
    """Every key. One that only later rows have goes where they have it, so that coordinates stay together."""
    columns: list[str] = []
    for keys in dict.fromkeys(map(tuple, rows)):
        position = len(columns)
        for key in reversed(keys):
            if key in columns:
                position = columns.index(key)
            else:
                columns.insert(position, key)
    return columns


def _lines(rows: Sequence[Json]) -> list[list[str]]:
    def cell(value: Any) -> str:
        plain = formatting.text(value) if isinstance(value, float) else "" if value is None else str(value)
        return re.sub(r"[\s\x00-\x1f\x7f]+", " ", plain)

    columns = columns_of(rows)
    return [list(map(cell, columns)), *([cell(row.get(key)) for key in columns] for row in rows)]


def _encoder(allow_nan: bool = True) -> json.JSONEncoder:
    @functools.lru_cache(maxsize=1)  # Neighbouring rows often have one time.
    def plain(other: Any) -> str:
        return other.replace(tzinfo=None).isoformat() + "Z" if hasattr(other, "timestamp") else str(other)

    return json.JSONEncoder(ensure_ascii=False, allow_nan=allow_nan, check_circular=False, default=plain)
