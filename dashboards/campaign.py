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
from quintain.dashboards.verdicts import Cards, heat_map
from quintain.db import activity, results
from quintain.db.campaigns import rows, statuses
from quintain.db.history import records
from quintain.db.history.records import Record
from quintain.db.history.verdicts import verdicts
from quintain.db.schema import SEARCH, campaigns, cells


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

    cards = Cards.of(dashboard, campaign)
    shown, first = cards.cells, cards.cells[0]
    details = _details(dashboard, campaign, cells.c.cell.in_([cell.cell for cell in shown]))
    outputs = results.summary_outputs(dashboard.database, campaign)
    pictured = [cell for cell in shown if "pictures" in outputs.get(cell.cell, ())]
    failed = [cell for cell in shown if cell.state == "failed"]
    return "campaign", {
        **common,
        "cards": cards,
        "cells": shown,
        "only": lambda coordinates: first.describe(coordinates, cards.varying),
        "describe": first.describe,
        "metrics": list(dict.fromkeys(name for cell in shown for name in cell.metrics)),
        "sides": [first.roles.attack] * bool(first.attacker) + list(first.defender)[-1:],
        "heat": heat_map(cards),
        "curves": charts.curves(shown, {cell: detail["curves"] for cell, detail in details.items()}),
        "sweeps": charts.sweeps(cards.verdicts),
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


def panels(dashboard: Dashboard, chosen: Sequence[Record], everything: Sequence[Record]) -> Iterator[Json]:
    """For some of one campaign's cells, all that there is to see. A worst case has its strongest attack's pictures."""
    campaign = chosen[0].head["id"]
    outputs = results.summary_outputs(dashboard.database, campaign)
    details = _details(dashboard, campaign, cells.c.cell.in_([cell.cell for cell in chosen]))
    strongest = {each.lead: each.strongest for each in verdicts(everything)}
    for cell in chosen:
        source = (cell.is_worst_case and strongest.get(cell)) or cell
        pictures: list[Any] = []
        missing = None
        if name := outputs.get(source.cell, {}).get("pictures"):
            try:
                pictures = list(PICTURES.validate_json(dashboard.artifacts.data(name)))
            except QuintainError as error:  # The figures are in SQL, and still worth showing.
                missing = str(error)
        yield {
            "cell": cell,
            "source": source,
            **details[cell.cell],
            "missing": missing,
            "galleries": [each for each in pictures if each.kind == "gallery"],
            "tables": [each for each in pictures if each.kind == "table" and each.rows],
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
