"""What the page of one campaign shows."""

from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from quintain.core.campaign import NOTHING
from quintain.core.errors import QuintainError
from quintain.core.pictures import PICTURES, Chart, Matrix, Passage
from quintain.core.work import Json
from quintain.dashboards import charts, searches
from quintain.dashboards.pages import Dashboard
from quintain.db import activity, results
from quintain.db.campaigns import rows, statuses
from quintain.db.history import records
from quintain.db.history.records import Record
from quintain.db.history.verdicts import Verdict, verdicts
from quintain.db.schema import SEARCH, campaigns, cells

MOST_CELLS = 600
"""A page shows no more. The rest are for `results` and `query`."""


def page(dashboard: Dashboard, name: str) -> tuple[str, Json]:
    """The template for a campaign or a search, and its values."""
    campaign = records.resolve(dashboard.database, name)
    [head] = records.heads(dashboard.database, campaigns.c.id == campaign)
    [row] = rows(
        dashboard.database, sa.select(*campaigns.c["provenance", "document"]).where(campaigns.c.id == campaign)
    )
    common = {
        "head": head,
        **row,
        **progress(dashboard, campaign),
        "log": activity.last_messages(dashboard.database, campaign),
    }
    if head["family"] == SEARCH:
        return "search", common | searches.page(dashboard, head)

    everything = records.records(dashboard.database, campaigns.c.id == campaign)
    judged = list(_within(verdicts(everything)))
    shown = sorted({cell for verdict in judged for cell in verdict.cells}, key=lambda cell: cell.cell)[:MOST_CELLS]
    details = _details(dashboard, campaign, cells.c.cell.in_([cell.cell for cell in shown]))
    varying = charts.varying_keys(everything)
    outputs = results.summary_outputs(dashboard.database, campaign)
    pictured = [cell for cell in shown if "pictures" in outputs.get(cell.cell, ())]
    failed = [cell for cell in shown if cell.state == "failed"]
    scores = [cell.score["value"] for cell in shown if cell.score]
    warned = [cell.warnings for cell in shown if cell.state == "done"]
    first = shown[0]
    return "campaign", {
        **common,
        "cells": shown,
        "total": len(everything),
        "varying": varying,
        "only": lambda coordinates: first.describe(coordinates, varying),
        "describe": first.describe,
        "metrics": list(dict.fromkeys(name for cell in shown for name in cell.metrics)),
        "scale": (min([0, *scores]), max([1, *scores])) if scores else None,
        "defenders": list(charts.grouped(judged, lambda verdict: first.describe(verdict.cells[0].defender)).values()),
        "general": [text for text in (warned[0] if warned else ()) if all(text in own for own in warned)],
        "sides": [first.roles.attack] * bool(first.attacker) + list(first.defender)[-1:],
        "heat": _heat_map(shown, varying),
        "curves": charts.curves(shown, {cell: detail["curves"] for cell, detail in details.items()}),
        "sweeps": charts.sweeps(judged),
        "failures": charts.grouped(failed, lambda cell: details[cell.cell]["error"]),
        "pictured": pictured,
        "chosen": _first_shown(pictured or shown),
        "earlier": next(iter(records.before(dashboard.database, head)), None),
        "machines": activity.machines(dashboard.database, campaign),
    }


def progress(dashboard: Dashboard, campaign: str) -> Json:
    found = statuses(dashboard.database, campaign)
    if not found:
        raise QuintainError(f"There is no campaign {campaign}.")
    return {"status": found[0], "finished": activity.finished_cells(dashboard.database, campaign)}


def panels(dashboard: Dashboard, chosen: Sequence[Record]) -> Iterator[Json]:
    """For each of one campaign's cells, all that there is to see of it."""
    campaign = chosen[0].head["id"]
    outputs = results.summary_outputs(dashboard.database, campaign)
    details = _details(dashboard, campaign, cells.c.cell.in_([cell.cell for cell in chosen]))
    for cell in chosen:
        pictures: list[Any] = []
        missing = None
        if name := outputs.get(cell.cell, {}).get("pictures"):
            try:
                pictures = list(PICTURES.validate_json(dashboard.artifacts.data(name)))
            except QuintainError as error:  # The figures are in SQL, and still worth showing.
                missing = str(error)
        yield {
            "cell": cell,
            **details[cell.cell],
            "missing": missing,
            "galleries": [each for each in pictures if each.kind == "gallery"],
            "figures": [charts.of_picture(each) for each in pictures if isinstance(each, Chart | Matrix)],
            "texts": [
                (each.title, [(passage.label, list(_pieces(passage))) for passage in each.passages])
                for each in pictures
                if each.kind == "passages"
            ],
        }


def _details(dashboard: Dashboard, campaign: str, which: records.Where) -> dict[int, Json]:
    query = sa.select(*cells.c["cell", "curves", "error", "mlflow_run"]).where(cells.c.campaign_id == campaign, which)
    return {row.pop("cell"): row for row in rows(dashboard.database, query)}


def _within(found: list[Verdict]) -> Iterator[Verdict]:
    """The first verdicts, each whole, so that none is drawn from only some of its attacks."""
    count = 0
    for verdict in found:
        if count < MOST_CELLS:
            yield verdict
        count += len(verdict.cells)


def _heat_map(shown: list[Record], varying: list[str]) -> Json:
    """A row per attack under each set of conditions, and a column per defender."""

    def row_of(cell: Record) -> tuple[str, str]:
        return cell.describe(cell.conditions, varying), cell.attacker

    drawn = [cell for cell in shown if cell.score or cell.state != "done"]
    columns = {cell.describe(cell.defender): cell.defender for cell in drawn}
    lines = charts.grouped(drawn, row_of)
    blocks = charts.grouped(lines, lambda row: row[0])
    return {
        "columns": columns,
        "blocks": {
            conditions: {row[1]: {cell.describe(cell.defender): cell for cell in lines[row]} for row in block}
            for conditions, block in blocks.items()
        },
    }


def _first_shown(found: list[Record]) -> Record:
    """The strongest attack on a defended model, if there is one."""

    def rank(cell: Record) -> tuple[bool, bool, float]:
        # Without a defense, the lowest figure is often that of a control, such as a payload of 0.
        sign = 1 if cell.roles.defense in cell.coordinates else -1
        return not cell.score or cell.attacker == NOTHING, not cell.defended, sign * cell.merit if cell.score else 0

    return min(found, key=rank)


def _pieces(passage: Passage) -> Iterator[tuple[str, str | None]]:
    """Each stretch of the text, with what replaced it, or None where it was left alone."""
    position = 0
    for start, end, replacement in passage.edits:
        yield passage.text[position:start], None
        yield passage.text[start:end], replacement
        position = end
    yield passage.text[position:], None
