"""A campaign's verdict cards and its heat map."""

from dataclasses import dataclass

from quintain.core.campaign import NOTHING
from quintain.core.work import Json
from quintain.dashboards import charts
from quintain.dashboards.pages import Dashboard
from quintain.db.history import records
from quintain.db.history.conclusions import Conclusion, conclude
from quintain.db.history.records import Record
from quintain.db.history.verdicts import Verdict, verdicts
from quintain.db.schema import campaigns

MOST_CELLS = 600
"""A page shows no more. The rest are for `results` and `query`."""


@dataclass
class Cards:
    """The first verdicts of a campaign, each whole, so that none is drawn from only some of its attacks."""

    verdicts: list[Verdict]
    conclusions: dict[Verdict, Conclusion]
    everything: list[Record]

    @classmethod
    def of(cls, dashboard: Dashboard, campaign: str) -> "Cards":
        everything = records.records(dashboard.database, campaigns.c.id == campaign)
        shown, count = [], 0
        for verdict in verdicts(everything):
            if count < MOST_CELLS:
                shown.append(verdict)
            count += len(verdict.cells)
        return cls(shown, conclude(dashboard.database, dashboard.artifacts, shown), everything)

    def __post_init__(self) -> None:
        cells = {cell for verdict in self.verdicts for cell in verdict.cells}
        self.cells = sorted(cells, key=lambda cell: cell.cell)[:MOST_CELLS]
        self.varying = charts.varying_keys(self.everything)
        self.defenders = list(
            charts.grouped(self.verdicts, lambda each: tuple(each.cells[0].defender.items())).values()
        )
        scores = [cell.score["value"] for cell in self.cells if cell.score]
        self.scale = (min([0, *scores]), max([1, *scores])) if scores else None
        warned = [cell.warnings for cell in self.cells if cell.state == "done"]
        self.general = [text for text in (warned[0] if warned else ()) if all(text in own for own in warned)]
        """The warnings that every cell has."""

    def lowest(self, group: list[Verdict]) -> Conclusion | None:
        """Of a defender's verdicts under several conditions, the one in which it fares worst. A control is none."""
        found = (self.conclusions[verdict] for verdict in group if verdict in self.conclusions)
        return min((each for each in found if not each.lead.is_control), key=lambda each: each.lead.merit, default=None)


def heat_map(cards: Cards) -> Json:
    """A row per attack under each set of conditions, and a column per defender."""

    def row_of(cell: Record) -> tuple[str, str]:
        return cell.describe(cell.conditions, cards.varying), cell.attacker

    drawn = [cell for cell in cards.cells if cell.score or cell.state != "done"]
    lines = charts.grouped(drawn, row_of)
    return {
        "columns": {cell.describe(cell.defender): cell.defender for cell in drawn},
        "blocks": {
            conditions: {row[1]: {cell.describe(cell.defender): cell for cell in lines[row]} for row in block}
            for conditions, block in charts.grouped(lines, lambda row: row[0]).items()
        },
        "taken": {cell: _taken(cell, verdict.clean) for verdict in cards.verdicts for cell in verdict.cells},
    }


def _taken(cell: Record, clean: Json | None) -> float:
    """The share of the unattacked figure that a cell's attack took. A control, such as a payload of 0, takes none."""
    if not cell.score or cell.attacker == NOTHING or cell.is_control:
        return 0
    value, higher = cell.score["value"], cell.score["better"] != "lower"
    if clean and clean["value"] and higher:
        return float(min(1, max(0, 1 - value / clean["value"])))
    if success := cell.metrics.get("success_rate"):
        return float(success["value"] or 0)
    return float(1 - value if higher else value) if 0 <= value <= 1 else 0
