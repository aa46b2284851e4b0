"""What the page of one campaign shows."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from quintain.core.errors import QuintainError
from quintain.core.pictures import PICTURES, Chart, Matrix, Passage
from quintain.core.work import Json
from quintain.dashboards import charts, searches
from quintain.dashboards.pages import Site
from quintain.db import activity, results
from quintain.db.campaigns import rows, statuses
from quintain.db.history import records
from quintain.db.history.formatting import ATTACKERS, DEFENDERS, NOTHING, place
from quintain.db.history.records import Record
from quintain.db.history.verdicts import Verdict, value_of, verdicts
from quintain.db.schema import SEARCH, campaigns, cells

MOST_CELLS = 600
"""A page shows no more. The rest are for `results` and `query`."""


def page(site: Site, name: str) -> tuple[str, Json]:
    """The template for a campaign or a search, and its values."""
    campaign = records.resolve(site.database, name)
    [head] = records.heads(site.database, campaigns.c.id == campaign)
    [row] = rows(site.database, sa.select(*campaigns.c["provenance", "document"]).where(campaigns.c.id == campaign))
    common = {"head": head, **row, **progress(site, campaign), "log": activity.last_messages(site.database, campaign)}
    if head["family"] == SEARCH:
        return "search", common | searches.page(site, head)

    everything = records.records(site.database, campaigns.c.id == campaign)
    judged = list(_within(verdicts(everything)))
    shown = sorted((cell for verdict in judged for cell in verdict.cells), key=lambda cell: cell.cell)[:MOST_CELLS]
    details = _details(site, campaign, cells.c.cell.in_([cell.cell for cell in shown]))
    varying = charts.varying_keys(everything)
    outputs = results.summary_outputs(site.database, campaign)
    pictured = [cell for cell in shown if "pictures" in outputs.get(cell.cell, ())]
    failed = [cell for cell in shown if cell.state == "failed"]
    scores = [value_of(cell) for cell in shown if cell.score]
    warned = [cell.warnings for cell in shown if cell.state == "done"]
    keys = dict.fromkeys(key for cell in shown for key in cell.coordinates)
    return "campaign", {
        **common,
        "cells": shown,
        "total": len(everything),
        "varying": varying,
        "only": functools.partial(charts.apart, varying=varying),
        "metrics": list(dict.fromkeys(name for cell in shown for name in cell.metrics)),
        "scale": (min([0, *scores]), max([1, *scores])) if scores else None,
        "defenders": list(charts.grouped(judged, lambda verdict: place(verdict.cells[0].defender)).values()),
        "general": [text for text in (warned[0] if warned else ()) if all(text in own for own in warned)],
        "sides": [[key for key in side if key in keys][-1:] for side in (ATTACKERS, DEFENDERS)],
        "heat": _heat(shown, varying),
        "curves": charts.curves(shown, {cell: detail["curves"] for cell, detail in details.items()}),
        "sweeps": charts.sweeps(judged),
        "failures": charts.grouped(failed, lambda cell: details[cell.cell]["error"]),
        "pictured": pictured,
        "chosen": _most_telling(pictured or shown),
        "earlier": next(iter(records.before(site.database, head)), None),
        "machines": activity.machines(site.database, campaign),
    }


def progress(site: Site, campaign: str) -> Json:
    found = statuses(site.database, campaign)
    if not found:
        raise QuintainError(f"There is no campaign {campaign}.")
    return {"status": found[0], "finished": activity.finished_cells(site.database, campaign)}


def panels(site: Site, chosen: Sequence[Record]) -> Iterator[Json]:
    """For each of one campaign's cells, all that there is to see of it."""
    campaign = chosen[0].head["id"]
    outputs = results.summary_outputs(site.database, campaign)
    details = _details(site, campaign, cells.c.cell.in_([cell.cell for cell in chosen]))
    for cell in chosen:
        pictures: list[Any] = []
        missing = None
        if name := outputs.get(cell.cell, {}).get("pictures"):
            try:
                pictures = list(PICTURES.validate_json(site.artifacts.data(name)))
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


def _details(site: Site, campaign: str, which: records.Where) -> dict[int, Json]:
    query = sa.select(*cells.c["cell", "curves", "error", "mlflow_run"]).where(cells.c.campaign_id == campaign, which)
    return {row.pop("cell"): row for row in rows(site.database, query)}


def _within(found: list[Verdict]) -> Iterator[Verdict]:
    """The first verdicts, each whole, so that none is drawn from only some of its attacks."""
    count = 0
    for verdict in found:
        if count < MOST_CELLS:
            yield verdict
        count += len(verdict.cells)


def _heat(shown: list[Record], varying: list[str]) -> Json:
    """A row per attack under each set of conditions, and a column per defender."""

    def row_of(cell: Record) -> tuple[str, str]:
        return charts.apart(cell.conditions, varying), cell.attacker

    drawn = [cell for cell in shown if cell.score or cell.state != "done"]
    columns = {place(cell.defender): cell.defender for cell in drawn}
    lines = charts.grouped(drawn, row_of)
    blocks = charts.grouped(lines, lambda row: row[0])
    return {
        "columns": columns,
        "blocks": {
            conditions: {row[1]: {place(cell.defender): cell for cell in lines[row]} for row in block}
            for conditions, block in blocks.items()
        },
    }


def _most_telling(found: list[Record]) -> Record:
    """The strongest attack on a defended model, if there is one."""

    def rank(cell: Record) -> tuple[bool, bool, float]:
        bare = cell.coordinates.get("defense") == NOTHING
        # Without a defense, the lowest figure is often that of a control, such as a payload of 0.
        sign = 1 if "defense" in cell.coordinates else -1
        return not cell.score or cell.attacker == NOTHING, bare, sign * value_of(cell) if cell.score else 0

    return min(found, key=rank)


def _pieces(passage: Passage) -> Iterator[tuple[str, str | None]]:
    """Each stretch of the text, with what replaced it, or None where it was left alone."""
    position = 0
    for start, end, replacement in passage.edits:
        yield passage.text[position:start], None
        yield passage.text[start:end], replacement
        position = end
    yield passage.text[position:], None
