"""The options with which a command writes a table to the screen or to a file."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from quintain.core.errors import QuintainError
from quintain.core.work import Json
from quintain.jobs.output import display

if TYPE_CHECKING:
    from quintain.jobs.client import Client

FORMATS = {".json": "json", ".csv": "csv", ".parquet": "parquet", ".md": "markdown", ".tex": "latex"}


@dataclass
class Output:
    """Where a table goes. Each field is a parameter of the commands that write one."""

    file: Annotated[Path | None, typer.Argument(help="Where to write; its ending gives the format.")] = None
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The same as FILE.")] = None
    json: Annotated[bool, typer.Option("--json", help="Write JSON.")] = False
    csv: Annotated[bool, typer.Option("--csv", help="Write CSV.")] = False
    parquet: Annotated[bool, typer.Option("--parquet", help="Write Parquet.")] = False
    markdown: Annotated[bool, typer.Option("--markdown", help="Write the table as Markdown.")] = False
    latex: Annotated[bool, typer.Option("--latex", help="Write the table as LaTeX.")] = False

    def __post_init__(self) -> None:
        self.path = self.file or self.output
        chosen = [name for name in FORMATS.values() if getattr(self, name)]
        if len(chosen) > 1 or (self.file and self.output) or (self.parquet and not self.path and sys.stdout.isatty()):
            raise QuintainError("Give one format and at most one file. Parquet needs a file.")
        self.format = chosen[0] if chosen else FORMATS.get(self.path.suffix.lower()) if self.path else None
        self.for_programs = self.format in ("json", "csv", "parquet")

    def check(self) -> None:
        if self.path and not self.format:
            raise QuintainError(f"The format of {self.path} is unclear. End it in one of {', '.join(FORMATS)}.")

    def present(self, rows: list[Json]) -> None:
        """A table for people."""
        from quintain.jobs.output.tables import split_off_shared, stacked

        if not self.format:
            line, rows = split_off_shared(rows)
            if line:
                display.console().print(line, soft_wrap=True)
            rows = stacked(rows) if display.is_narrow() else rows
        self.write(rows, most=None)

    def results(self, client: "Client", campaign: str) -> None:
        """A campaign's metrics, or a search's trials."""
        from quintain.db import schema
        from quintain.db.history import records
        from quintain.jobs.output import tables

        if self.for_programs or client.status(campaign)["family"] == schema.SEARCH:
            return self.write(client.results(campaign))
        return self.write(tables.results(records.records(client.database, schema.campaigns.c.id == campaign)))

    def write(self, rows: Any, columns: Sequence[str] = (), most: int | None = 200) -> None:
        """Rows or an Arrow table. On the screen, only the first `most`."""
        from quintain.jobs import export

        if self.format in ("csv", "parquet"):
            table = export.table_of(rows, columns) if isinstance(rows, list) else rows
            return getattr(export, f"write_{self.format}")(table, self.path)  # type: ignore[no-any-return]
        shown = rows if self.format else rows[:most]
        shown = shown if isinstance(shown, list) else shown.to_pylist()
        if self.format:
            text = getattr(export, f"as_{self.format}")(shown)
            (self.path.write_bytes if self.path else sys.stdout.buffer.write)(text.encode())
            return None
        if shown:
            columns = export.columns_of(shown)
            display.table(shown, columns, keys=columns.index("sample") + 1 if "sample" in columns else 1)
        if len(shown) < len(rows):
            display.say(f"The first {len(shown)} of {len(rows):,} rows. Write them all with --csv or --json.", "dim")
        return None


def writes_a_table(command: Callable[..., None]) -> Callable[..., None]:
    """Puts the fields of `Output` in place of a command's first parameter."""
    own, shared = list(inspect.signature(command).parameters.values())[1:], inspect.signature(Output).parameters

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(Output(**{name: given.pop(name) for name in shared}), **given)

    parameters = [*own, *shared.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
