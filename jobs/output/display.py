"""How the command line shows things. Users' text is always shown as text, never read as markup."""

import contextlib
import datetime
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from rich import box, progress
from rich.console import Console
from rich.table import Table

from quintain.core.work import Json
from quintain.db.history import formatting

if TYPE_CHECKING:
    from quintain.db.campaigns import Status

_SENTENCES = 8
_WIDE = 150
"""The columns from which a figure and its interval fit on one line."""


def console(stderr: bool = False) -> Console:
    terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=None if terminal else 400)


def say(text: str, style: str = "") -> None:
    """A message for the user, on stderr so that stdout holds only data."""
    console(stderr=True).print(text, style=style, soft_wrap=True)


def as_json(value: Any) -> None:
    print(json.dumps(value, ensure_ascii=False, default=lambda time: time.isoformat() + "Z"))


def table(rows: Iterable[Json], columns: Iterable[str] | None = None) -> None:
    rows = list(rows)
    columns = list(columns or dict.fromkeys(key for row in rows for key in row))
    grid = Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0) if console().width >= 100 else 0
    )
    for column in columns:
        grid.add_column(column.replace("_", " "), overflow="fold")
    for row in rows:
        grid.add_row(*(_text(row.get(column)) for column in columns))
    console().print(grid)


def _text(value: Any) -> str:
    if isinstance(value, datetime.datetime):
        return f"{value.replace(tzinfo=datetime.UTC).astimezone():%Y-%m-%d %H:%M:%S}"
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def duration(seconds: float | None) -> str:
    return "" if seconds is None else str(datetime.timedelta(seconds=round(seconds)))


def statuses(rows: list["Status"]) -> None:
    table(
        {
            **{key: row[key] for key in ("id", "name", "family")},
            "state": row["state"] + (" (no supervisor)" if not row["finished_at"] and not row["supervised"] else ""),
            "steps": f"{row['steps_done']}/{row['steps']}",
            "progress": f"{row['progress']:.0%}",
            "eta": duration(row["eta"]),
            "submitted": row["submitted_at"],
        }
        for row in rows
    )


def cells(found: list[Json]) -> None:
    """The result table, then what should be known before trusting it."""
    wide = console().width >= _WIDE
    places = [{key: formatting.text(value) for key, value in cell["coordinates"].items()} for cell in found]
    constant = {key: value for key, value in places[0].items() if all(place.get(key) == value for place in places)}
    if constant:
        console().print(", ".join(f"{key}: {value}" for key, value in constant.items()))
    table(
        {
            **{key: value for key, value in place.items() if key not in constant},
            "attacker": cell["knowledge"] + ", in doubt" * bool(cell["doubts"] and cell["state"] == "done"),
            **({} if cell["state"] == "done" else {"state": cell["state"]}),
            **{metric["metric"]: _figure(metric, wide) for metric in cell["metrics"]},
        }
        for cell, place in zip(found, places, strict=True)
    )
    console().print("Brackets hold 95% intervals.", style="dim")
    remarks: dict[tuple[str, str], list[str]] = {}
    for cell, place in zip(found, places, strict=True):
        doubts = cell["doubts"] or [] if cell["state"] == "done" else []
        said = [("In doubt", text) for text in doubts]
        said += [("Warning", text) for text in cell["warnings"] or () if text not in doubts]
        for remark in [("Failed", cell["error"])] if cell["error"] else said:
            remarks.setdefault(remark, []).append(" / ".join(place.values()))
    for (kind, text), where in remarks.items():
        scope = "every cell" if len(where) == len(found) else "; ".join(where[:3]) + ("; …" if where[3:] else "")
        console().print(f"{kind} ({scope}): {text}", style="red" if kind == "Failed" else "yellow", soft_wrap=True)


def conclusions(sentences: list[str]) -> None:
    if sentences:
        rest = [f"… and {len(sentences) - _SENTENCES} more, which `quintain report` shows."] * bool(
            sentences[_SENTENCES:]
        )
        console().print("\n".join(["", *sentences[:_SENTENCES], *rest]), style="bold", soft_wrap=True)


def _figure(metric: Json, wide: bool) -> str:
    if metric["value"] is None:
        return "-"
    value, interval, n = (
        formatting.number(metric["unit"], metric["value"]),
        formatting.interval(metric),
        f"n={metric['n']}",
    )
    return " ".join(filter(None, (value, interval, n))) if wide else f"{value} {n}\n{interval.replace(' ', '')}".strip()


def method(entry: Json) -> None:
    console().print(f"\n{entry['name']} ({entry['kind']})", style="bold")
    console().print("\n\n".join(filter(None, (entry["summary"], entry["citation"]))) + "\n", width=110)
    table(
        {
            "setting": each["name"],
            "default": "required" if each["required"] else json.dumps(each["default"]),
            "meaning": each["description"],
        }
        for each in entry["settings"]
    )


@contextlib.contextmanager
def watching() -> Iterator[Callable[["Status"], None]]:
    """A progress bar on a terminal; elsewhere a line every ten seconds."""
    screen = console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
    )
    printed = float("-inf")
    with progress.Progress(
        *columns, console=screen, transient=True, refresh_per_second=2, disable=not screen.is_terminal
    ) as bar:
        task = bar.add_task("starting", total=None)

        def watch(status: "Status") -> None:
            nonlocal printed
            line = "{id} {name}: {progress:.0%}, {steps_done}/{steps} steps".format_map(status)
            line += f", ETA {duration(status['eta'])}" if status["eta"] else ""
            bar.update(task, description=line, total=1, completed=status["progress"])
            if not screen.is_terminal and time.monotonic() - printed > 10:
                printed = time.monotonic()
                say(line)

        yield watch
