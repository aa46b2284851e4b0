"""Tables for people, with each figure beside its interval. The screen, Markdown and LaTeX share them."""

import datetime
import itertools

from quintain.core import doubts
from quintain.core.work import Json
from quintain.db.history import formatting
from quintain.db.history.records import Record
from quintain.db.history.verdicts import distinctions

_BENEATH = {"name": "campaign", "date": "campaign", "attacker": "attack", "data": "under", "metric": "value [95%]"}


def history(found: list[Record], metric: str | None, settings: bool = False) -> list[Json]:
    rows, apart = [], distinctions(found, settings)
    for record in found:
        head, shown = record.head, record.shown(metric)
        submitted = head["submitted_at"].replace(tzinfo=datetime.UTC).astimezone()
        rows.append(
            {
                "campaign": head["id"],
                "name": head["name"],
                "date": f"{submitted:%Y-%m-%d}",
                "data": record.data,
                "defender": record.describe(record.defender) + (f" ({apart[record]})" if apart[record] else ""),
                "attack": record.attacker,
                "under": " · ".join(filter(None, (record.threat, formatting.place(record.other_conditions)))),
                "attacker": record.knowledge,
                "metric": formatting.words(shown["metric"]),
                "value [95%]": formatting.figure(shown) + _mark(doubts.about(shown["metric"], record.doubts)),
                "n": shown["n"],
            }
        )
    return rows


def results(found: list[Record]) -> list[Json]:
    return [
        {
            **_written(record.coordinates),
            "attacker": record.knowledge + _mark(record.doubts),
            **{formatting.words(name): formatting.figure(row) for name, row in record.metrics.items()},
        }
        for record in found
    ]


def comparison(rows: list[Json]) -> list[Json]:
    return [
        {
            **_written(formatting.place_of(row)),
            "metric": row["metric"],
            **{side.upper(): formatting.number(row["unit"], row[side]) for side in "ab"},
            "B - A [95%]": formatting.figure(row, signed=True),
            "n": f"{row['n']}{'' if row['paired'] else ', unpaired'}",
            "verdict": row["verdict"] + _mark(row["doubts"]) * (row["verdict"] != "in doubt"),
        }
        for row in rows
    ]


def split_off_shared(rows: list[Json]) -> tuple[str, list[Json]]:
    """What several rows all say of their place, as one line, and the rows without it. A screen is narrow."""
    places = itertools.takewhile(lambda key: key not in ("A", "value [95%]"), rows[0] if rows[1:] else ())
    shared = {key: rows[0][key] for key in places if all(row.get(key) == rows[0][key] for row in rows)}
    line = ", ".join(f"{key}: {value}" for key, value in shared.items() if value)
    return line, [{key: value for key, value in row.items() if key not in shared} for row in rows]


def stacked(rows: list[Json]) -> list[Json]:
    """For a narrow screen: with some columns beneath others, so that a row's figure stays beside its place."""
    columns: dict[str, list[str]] = {key: [key] for key in (rows[0] if rows else ())}
    for key, above in _BENEATH.items():
        if key in columns and above in columns:
            columns[above] += columns.pop(key)
    return [
        {", ".join(keys): "\n".join(str(row.get(key, "")) for key in keys).strip() for keys in columns.values()}
        for row in rows
    ]


def _mark(found: list[str]) -> str:
    return ", in doubt" if found else ""


def _written(coordinates: Json) -> Json:
    return {key: formatting.text(value) for key, value in coordinates.items()}
