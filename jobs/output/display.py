"""How the command line shows things. Users' text is always shown as text, never read as markup."""

import contextlib
import datetime
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from rich import progress
from rich.console import Console

from quintain.core.work import Json
from quintain.db.history import formatting
from quintain.jobs.output import layout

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


def is_narrow() -> bool:
    return console().width < _WIDE


def table(rows: Iterable[Json], columns: Iterable[str] | None = None, keys: int = 1) -> None:
    """If the screen is too narrow for all of the columns, the first `keys` stand before each part of them."""
    rows, screen = list(rows), console()
    names = columns or dict.fromkeys(key for row in rows for key in row)
    texts = [[name.replace("_", " "), *(_text(row.get(name)) for row in rows)] for name in names]
    for number, part in enumerate(layout.fitted(texts, screen.width, keys)):
        screen.print(*[""] * bool(number), part)


def _text(value: Any) -> str:
    if isinstance(value, datetime.datetime):
        return f"{value.replace(tzinfo=datetime.UTC).astimezone():%Y-%m-%d %H:%M:%S}"
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def duration(seconds: float | None) -> str:
    return "" if seconds is None else str(datetime.timedelta(seconds=round(seconds)))


def statuses(rows: list["Status"]) -> None:
    active = any(not row["finished_at"] for row in rows) or len(rows) == 1
    table(
        {
            **{key: row[key] for key in ("id", "name", "family")},
            "state": row["state"] + (" (no supervisor)" if not row["finished_at"] and not row["supervised"] else ""),
            "steps": f"{row['steps_done']}/{row['steps']}",
            **({"progress": f"{row['progress']:.0%}", "eta": duration(row["eta"])} if active else {}),
            "submitted": row["submitted_at"],
        }
        for row in rows
    )


def cells(found: list[Json]) -> None:
    """The result table, then what should be known before trusting it."""
    wide, unfinished = not is_narrow(), any(cell["state"] != "done" for cell in found)
    places = [{key: formatting.text(value) for key, value in cell["coordinates"].items()} for cell in found]
    constant = {key: value for key, value in places[0].items() if all(place.get(key) == value for place in places)}
    if constant:
        console().print(", ".join(f"{key}: {value}" for key, value in constant.items()))
    rows = (
        {
            **{key: value for key, value in place.items() if key not in constant},
            "attacker": cell["knowledge"] + ", in doubt" * bool(cell["doubts"] and cell["state"] == "done"),
            **({"state": cell["state"]} if unfinished else {}),
            **{formatting.words(metric["metric"]): _figure(metric, wide) for metric in cell["metrics"]},
        }
        for cell, place in zip(found, places, strict=True)
    )
    table(rows, keys=len(places[0]) - len(constant) + 1)
    if any(formatting.interval(metric) for cell in found for metric in cell["metrics"]):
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
    value, interval = formatting.number(metric["unit"], metric["value"]), formatting.interval(metric)
    if not interval:  # It is a count or a setting, and no estimate.
        return value
    return f"{value} {interval} n={metric['n']}" if wide else f"{value} n={metric['n']}\n{interval.replace(' ', '')}"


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
