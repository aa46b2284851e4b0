"""What the page of a search shows."""

from collections.abc import Callable
from typing import Any

from quintain.core.work import Json
from quintain.dashboards.charts import COLOURS, GREY, Figure, axis, escaped, grouped, scale_for, span_for
from quintain.dashboards.pages import Dashboard
from quintain.dashboards.verdicts import Cards
from quintain.db import searches
from quintain.db.history.formatting import measure, words
from quintain.db.history.trials import standing, units_of

_MARKERS = {
    "stopped early": {"color": GREY, "symbol": "circle-open", "size": 8},
    "running": {"color": GREY, "symbol": "square-open", "size": 8},
    "infeasible": {"color": COLOURS[3], "symbol": "x", "size": 8},
    "complete": {"color": COLOURS[0], "size": 9},
    "Pareto front": {"color": COLOURS[1], "size": 11},
    "tied": {"color": COLOURS[1], "size": 9},
    "winner": {"color": COLOURS[1], "symbol": "star", "size": 16},
}

_Reading = Callable[[Json], Any]


def page(dashboard: Dashboard, head: Json) -> Json:
    found = {"front": [], "test": None, "verdict": None, **searches.report(dashboard.database, head["id"])}
    objectives, trials = head["settings"]["objectives"], found["trials"]
    for trial in trials:
        trial["status"] = standing(trial, found)
    measured = [trial for trial in trials if trial["values"] and trial["state"] != "failed"]
    settings = list(dict.fromkeys(key for trial in trials for key in trial["params"]))
    units = units_of(dashboard.database, measured)
    first, *others = (objective["name"] for objective in objectives)

    def against(title: str, read: _Reading, joined: bool = False, **options: Any) -> Figure:
        traces = _traces(measured, read, lambda trial: trial["values"].get(first), joined)
        heights = list({trial["values"][first] for trial in measured})
        up = axis(first, units.get(first), **({} if heights[1:] else span_for(heights)))
        return Figure(
            words(measure(title)), traces, {"xaxis": axis(measure(title), units.get(title), **options), "yaxis": up}
        )

    def value(name: str) -> _Reading:
        return lambda trial: trial["values"].get(name)

    def setting(key: str) -> Figure:
        tried = [trial["params"].get(key) for trial in measured]
        if any(type(each) not in (int, float) for each in tried):
            return against(key, lambda trial: escaped(trial["params"].get(key)), type="category")
        return against(key, lambda trial: trial["params"][key], **scale_for(tried))

    return {
        **found,
        **(_tested(dashboard, found["test"], settings) if found["test"] else {}),
        "scopes": {
            each["name"]: own["where"]
            for each, own in zip(objectives, head["settings"]["search"]["objective"], strict=True)
        },
        "objectives": objectives,
        "settings": settings,
        "units": units,
        # In more than two dimensions a front is no line.
        "fronts": [against(name, value(name), joined=others == [name]) for name in units if name != first],
        "effects": [
            against("trial", lambda trial: trial["number"], dtick=1 + len(trials) // 10),
            *map(setting, settings),
        ]
        if measured
        else [],
    }


def _tested(dashboard: Dashboard, test: Json, settings: list[str]) -> Json:
    """The default value of each setting, and the winner's verdicts over all of its campaign's attacks."""
    default, winner = (Cards.of(dashboard, test[role]) for role in ("default", "winner"))
    values = {key: [value for cell in default.cells[:1] for value in cell.setting(key)] for key in settings}
    return {"defaults": {key: own[0] for key, own in values.items() if own}, "cards": winner}


def _traces(trials: list[Json], x: _Reading, y: _Reading, joined: bool) -> list[Json]:
    groups = grouped(trials, lambda trial: trial["status"])
    traces = []
    if joined and (front := sorted([*groups["winner"], *groups["Pareto front"]], key=x)):
        line = {"mode": "lines", "line": {"color": COLOURS[1], "width": 1.5}, "showlegend": False, "hoverinfo": "skip"}
        traces.append({**line, "x": list(map(x, front)), "y": list(map(y, front))})
    for status, marker in _MARKERS.items():
        if group := groups[status]:
            notes = [
                "<br>".join([f"trial {t['number']}", *(f"{escaped(k)} = {escaped(v)}" for k, v in t["params"].items())])
                for t in group
            ]
            points = {"x": list(map(x, group)), "y": list(map(y, group)), "hovertext": notes}
            traces.append({"mode": "markers", "name": status, "marker": marker, **points})
    return traces
