"""How figures and coordinates read, alike in tables and on pages."""

import itertools
import json
import re
from collections.abc import Container
from typing import Any

from quintain.core.spelling import ABBREVIATIONS
from quintain.core.work import Json


def words(name: str) -> str:
    return re.sub(rf"\b({'|'.join(ABBREVIATIONS)})\b", lambda found: ABBREVIATIONS[found[0]], name.replace("_", " "))


def heading(name: str) -> str:
    written = words(name)
    return written[:1].upper() + written[1:]


def measure(name: str) -> str:
    """What a search's column holds. That of a `max_drop` constraint is the drop, and not the metric."""
    return f"drop in {name}" if re.search(r"[( ]max_drop \S+\)$", name) else name


def place(coordinates: Json, methods: Container[str | None] = ()) -> str:
    """Each value behind its key, but for the coordinates that name `methods`."""

    def part(key: str, value: Any) -> str:
        if key not in methods:
            return f"{key} {text(value)}"
        return f"no {key}" if value == "none" else text(value)

    return " · ".join(part(*item) for item in coordinates.items())


def number(unit: str | None, value: float | None, signed: bool = False, symbol: bool = True) -> str:
    """Fractions read as percentages, and a change in one as points."""
    if value is None:
        return "-"
    sign = "+" if signed else ""
    if unit == "fraction":
        return f"{100 * value:{sign}.1f}" + (" pt" if signed else "%") * symbol
    return format(value, sign + (".0f" if abs(value) >= 1000 else ".3f" if 0.001 <= abs(value) < 1 else ".4g"))


def interval(row: Json, signed: bool = False) -> str:
    if row["low"] is None or row["high"] is None or (row["n"] == 1 and row["low"] == row["high"]):
        return ""
    return "[{}, {}]".format(*(number(row["unit"], row[end], signed, symbol=False) for end in ("low", "high")))


def figure(row: Json, signed: bool = False) -> str:
    return f"{number(row['unit'], row['value'], signed)} {interval(row, signed)}".strip()


def text(value: Any) -> str:
    """A coordinate or a setting. A radius reads as it is usually written, in 255ths."""
    if isinstance(value, float):
        steps = value * 255
        in_255ths = 0 < value < 1 and abs(steps - round(steps)) < 1e-9 and round(value, 4) != value
        return f"{round(steps)}/255" if in_255ths else f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def place_of(row: Json) -> Json:
    """The coordinates of a row of a comparison, which come before its metric."""
    return dict(itertools.takewhile(lambda item: item[0] != "metric", row.items()))
