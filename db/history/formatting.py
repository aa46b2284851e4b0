"""How figures and coordinates read, alike in tables and on pages."""

import itertools
import json
import re
from typing import Any

from quintain.core.work import Json

ATTACKERS = ("attack", "embedder")
DEFENDERS = ("victim", "defense", "detector")
"""The coordinates that name each side. Any other, such as a payload or a swept key, is a condition."""
WORST_CASE = "worst-case"
NOTHING = "none"

_SPELLING = {"t map": "T-MAP", "top1": "top-1", **{name: name.upper() for name in ("map", "psnr", "ssim", "f1")}}


def words(name: str) -> str:
    return re.sub(rf"\b({'|'.join(_SPELLING)})\b", lambda found: _SPELLING[found[0]], name.replace("_", " "))


def heading(name: str) -> str:
    written = words(name)
    return written[:1].upper() + written[1:]


def place(coordinates: Json) -> str:
    """Names as they are, and anything else behind its key."""

    def part(key: str, value: Any) -> str:
        if key not in ATTACKERS + DEFENDERS:
            return f"{key} {text(value)}"
        return f"no {key}" if value == NOTHING else text(value)

    return " · ".join(part(*item) for item in coordinates.items())


def is_share(metric: str) -> bool:
    return not {"rate", "accuracy"}.isdisjoint(metric.partition(" ")[0].split("_"))


def number(metric: str, value: float | None, signed: bool = False, unit: bool = True) -> str:
    """Shares read as percentages, and a change in one as points."""
    if value is None:
        return "-"
    sign = "+" if signed else ""
    if is_share(metric):
        return f"{100 * value:{sign}.1f}" + (" pt" if signed else "%") * unit
    return format(value, sign + (".0f" if abs(value) >= 1000 else ".3f" if 0.001 <= abs(value) < 1 else ".4g"))


def interval(row: Json, signed: bool = False) -> str:
    if row["low"] is None or row["high"] is None or (row["n"] == 1 and row["low"] == row["high"]):
        return ""
    return "[{}, {}]".format(*(number(row["metric"], row[end], signed, unit=False) for end in ("low", "high")))


def figure(row: Json, signed: bool = False) -> str:
    return f"{number(row['metric'], row['value'], signed)} {interval(row, signed)}".strip()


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
