"""Writing a table for other programs."""

import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet


def write_csv(table: pa.Table, path: Path | None) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    for index, column in enumerate(table.schema):
        if pa.types.is_string(column.type):
            table = table.set_column(index, column, pc.replace_substring_regex(table[index], r"^([=+\-@\t\r])", r"'\1"))
    pyarrow.csv.write_csv(table, path or sys.stdout.buffer)


def write_parquet(table: pa.Table, path: Path | None) -> None:
    pyarrow.parquet.write_table(table, path or sys.stdout.buffer)
