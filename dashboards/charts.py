"""Plotly figures, as plain data. Plotly reads a little HTML in any text, so users' text is escaped."""

import functools
import html
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from quintain.core.campaign import NOTHING
from quintain.core.pictures import Chart, Matrix
from quintain.core.work import Json
from quintain.db.history import formatting
from quintain.db.history.formatting import words
from quintain.db.history.records import Record
from quintain.db.history.verdicts import Verdict

COLOURS = (
    "#3b6fd4",
    "#e0782c",
    "#2a9d78",
    "#c8456b",
    "#8462c9",
    "#a8861c",
    "#2aa7c7",
    "#8a6a52",
    "#d16cc0",
    "#6f9a2c",
    "#1d3f86",
    "#8f2d1a",
    "#0f5c5c",
    "#e3b505",
    "#5b2a86",
    "#f29ba8",
)
GREY = "#8691a3"
_DASHES = ("solid", "dash", "dot", "dashdot")


@dataclass
class Figure:
    title: str
    data: list[Json]
    layout: Json


def escaped(text: Any) -> str:
    return html.escape(formatting.text(text), quote=False)


def axis(title: str, unit: str | None = None, /, **options: Any) -> Json:
    share = {"tickformat": ".2~%", "hoverformat": ".1%"} if unit == "fraction" else {}
    return {"title": {"text": escaped(words(title))}, **share, **options}


def scale_for(values: Sequence[float]) -> Json:
    return {"type": "log", "dtick": 1} if 0 < 100 * min(values) <= max(values) else {}


def span_for(values: Sequence[float]) -> Json:
    """Fractions are shown on their whole scale, so that figures side by side can be compared."""
    return {"range": [-0.03, 1.03]} if min(values) >= 0 and max(values) <= 1 else {}


def grouped[T](items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Any, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def of_picture(picture: Chart | Matrix) -> Figure:
    if isinstance(picture, Matrix):
        trace = {"type": "heatmap", "z": picture.values, "colorscale": "Viridis", "colorbar": {"thickness": 10}}
        bare = {"showgrid": False, "constrain": "domain"}
        return Figure(
            picture.title, [trace], {"xaxis": bare, "yaxis": {**bare, "autorange": "reversed", "scaleanchor": "x"}}
        )
    if picture.kind == "bars" and not picture.x_label and all(len(series.x) == 1 for series in picture.series):
        return _named_bars(picture)
    style = {"lines": {"mode": "lines"}, "points": {"mode": "markers"}, "bars": {"type": "bar"}}[picture.kind]
    data = [
        {**style, "name": escaped(series.name), "x": series.x, "y": series.y, "marker": {"color": _colour(index)}}
        for index, series in enumerate(picture.series)
    ]
    layout = {"xaxis": axis(picture.x_label), "yaxis": axis(picture.y_label), "showlegend": len(data) > 1}
    return Figure(picture.title, data, layout)


def _named_bars(picture: Chart) -> Figure:
    """Each series is one bar, whose place means nothing."""
    names, lengths = [escaped(each.name) for each in picture.series], [each.y[0] for each in picture.series]
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": lengths,
        "y": names,
        "text": lengths,
        "marker": {"color": COLOURS[0]},
    }
    down = {"type": "category", "range": [max(len(names), 4) - 0.5, -0.5], "ticklabelstandoff": 6}
    return Figure(picture.title, [bars], {"xaxis": axis(picture.y_label), "yaxis": down, "showlegend": False})


def curves(cells: Sequence[Record], stored: dict[int, list[Json]]) -> dict[str, list[Figure]]:
    """For each set of conditions, a figure per kind of curve and defender. Under one attack, defenders share one."""
    drawn = [(cell, curve) for cell in cells for curve in stored.get(cell.cell) or () if curve["x"]]
    varying, kinds = varying_keys(cells), grouped(drawn, lambda pair: pair[1]["name"])
    one_attack = len({cell.attacker for cell, _ in drawn}) == 1

    def names(cell: Record) -> tuple[str, str]:
        """Of its figure and of its line."""
        defender = cell.describe(cell.defender, varying) or _defender(cell)
        return (cell.attacker, defender) if one_attack else (defender, cell.attacker)

    lines = list(dict.fromkeys(names(cell)[1] for cell, _ in drawn if not cell.is_worst_case))

    def trace(cell: Record, curve: Json) -> Json:
        name = names(cell)[1]
        line = {"color": _colour(lines.index(name))} if name in lines else {"color": GREY, "dash": "dot", "width": 3}
        return {"mode": "lines", "name": _legend(name, [cell]), "x": curve["x"], "y": curve["y"], "line": line}

    found = defaultdict(list)
    for name, kind in kinds.items():
        xs, ys = ([value for _, curve in kind for value in curve[side]] for side in "xy")
        up = axis(name.partition("_by_")[0], **span_for(ys))
        layout = {"xaxis": axis(kind[0][1]["x_label"], **scale_for(xs) if max(xs) > 1 else {}), "yaxis": up}
        facets = grouped(kind, lambda pair: (pair[0].describe(pair[0].conditions, varying), names(pair[0])[0]))
        for (conditions, subject), facet in facets.items():
            title = f"{formatting.heading(name)}: {subject}".removesuffix(": ")
            found[conditions].append(Figure(title, [trace(*pair) for pair in facet], layout))
    return found


def sweeps(verdicts: Sequence[Verdict]) -> dict[str, list[Figure]]:
    """The headline against each numeric coordinate that varies. Of many attacks, only the worst is drawn."""
    cells = [cell for verdict in verdicts for cell in verdict.cells if cell.score and cell.attacker != NOTHING]
    attacks = list(dict.fromkeys(cell.attacker for cell in sorted(cells, key=lambda cell: not cell.is_worst_case)))
    if len(attacks) > len(_DASHES):
        cells, attacks = [verdict.lead for verdict in verdicts if verdict.lead], []
    defenders = list(dict.fromkeys(_defender(cell) for cell in cells))
    varying, worst = varying_keys(cells), any(cell.is_worst_case for cell in cells) and attacks

    def others(key: str, cell: Record) -> str:
        return cell.describe(cell.conditions, set(varying) - {key})

    def trace(line: list[Record], key: str) -> Json:
        line = sorted(line, key=lambda cell: cell.coordinates[key])
        first, scores = line[0], [cell.score for cell in line if cell.score]
        name = first.describe(first.defender, varying) or _defender(first)
        plus, minus = (
            [abs(s[end] - s["value"]) if s[end] is not None else 0 for s in scores] for end in ("high", "low")
        )
        return {
            "mode": "lines+markers",
            "name": _legend(name + f" · {first.attacker}" * (len(attacks) > 1), line),
            "marker": {"symbol": ["circle-open" if cell.doubts else "circle" for cell in line]},
            "opacity": 0.5 if worst and not first.is_worst_case else 1,
            "x": [cell.coordinates[key] for cell in line],
            "y": [score["value"] for score in scores],
            "error_y": {"array": plus, "arrayminus": minus, "thickness": 1, "width": 2},
            "line": {
                "color": _colour(defenders.index(_defender(first))),
                "dash": _DASHES[attacks.index(first.attacker) if attacks else 0],
            },
        }

    found: dict[str, list[Figure]] = {}
    for key in varying:
        if not all(type(cell.conditions.get(key)) in (int, float) for cell in cells):
            continue
        headline, values = cells[0].head["headline"], sorted({cell.coordinates[key] for cell in cells})
        ticks: Json = {"tickvals": values, "ticktext": list(map(escaped, values))} if len(values) <= 8 else {}
        scores = [cell.metrics[headline] for cell in cells]
        up = axis(headline, scores[0]["unit"], **span_for([score["value"] for score in scores]))
        layout = {"xaxis": axis(key, **ticks), "yaxis": up}
        facets = grouped(cells, functools.partial(others, key))
        found[key] = []
        for title, facet in facets.items():
            lines = grouped(facet, lambda cell: (_defender(cell), cell.attacker if attacks else ""))
            found[key].append(Figure(title, [trace(line, key) for line in lines.values()], layout))
    return found


def varying_keys(cells: Sequence[Record]) -> list[str]:
    keys = dict.fromkeys(key for cell in cells for key in cell.coordinates)
    return [key for key in keys if len({cell.coordinates.get(key) for cell in cells}) > 1]


def _legend(name: str, cells: Sequence[Record]) -> str:
    return escaped(name + ", in doubt" * any(cell.doubts for cell in cells))


def _defender(cell: Record) -> str:
    return cell.describe(cell.defender)


def _colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]
