"""How each defense fared at its worst: in one campaign, and across all of them."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from quintain.core.campaign import NOTHING
from quintain.core.work import Json
from quintain.db.history.records import Record, Stored, flatten


@dataclass
class Verdict:
    """One defender under one threat and one set of conditions."""

    cells: list[Record]

    @property
    def attacks(self) -> list[Record]:
        return [cell for cell in self.cells if cell.is_attack]

    @property
    def strongest(self) -> Record | None:
        return min((cell for cell in self.attacks if cell.score), key=lambda cell: cell.merit, default=None)

    @property
    def lead(self) -> Record | None:
        """The per-sample worst case, or else the strongest attack. Where no attack was asked for, the clean result."""
        worst = next((cell for cell in self.cells if cell.is_worst_case and cell.score), None)
        return worst or (self.strongest if self.attacks else next((cell for cell in self.cells if cell.score), None))

    @property
    def clean(self) -> Json | None:
        """The figure without any attack: that of the attack `none`, or a metric such as `clean_accuracy`."""
        unattacked = (cell.score for cell in self.cells if cell.attacker == NOTHING and cell.score and self.attacks)
        measured = (row for cell in self.cells for name, row in cell.metrics.items() if name.startswith("clean_"))
        return next(unattacked, None) or next(measured, None)

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(warning for cell in self.cells for warning in cell.warnings))

    @property
    def unfinished(self) -> int:
        return sum(cell.state != "done" for cell in self.attacks)

    @property
    def untested(self) -> bool:
        """Whether a defense met no attacker who knew of it."""
        return self.cells[0].defended and not any(cell.knowledge == "adaptive" and cell.score for cell in self.attacks)


def verdicts(found: Iterable[Record]) -> list[Verdict]:
    groups: dict[Hashable, list[Record]] = defaultdict(list)
    for record in found:
        groups[record.head["id"], *record.defender.items(), *record.conditions.items()].append(record)
    return [
        Verdict([cell for cell in cells if cell.attacker == NOTHING or cell.own_threat == threat])
        for cells in groups.values()
        for threat in sorted({cell.own_threat for cell in cells if cell.attacker != NOTHING} or {""})
    ]


def tested_on(record: Record) -> Json:
    """A cell's protocol, less what leaves the test the same: what was trained on, and how many samples were taken."""
    return {key: value for key, value in record.protocol.items() if not key.startswith(record.roles.incidental)}


@dataclass
class Standing:
    """One defender's lowest figure in any campaign."""

    verdict: Verdict
    lead: Record
    campaigns: set[str] = field(default_factory=set)
    untested: bool = True


@dataclass
class Board:
    """Defenders that met the same test data and threat, and so can be ranked."""

    family: str
    headline: str
    protocol: Json
    conditions: Json
    """The part of the protocol that is among the cells' coordinates."""
    standings: list[Standing]

    @property
    def files(self) -> list[str]:
        return list(dict.fromkeys(value for value in self.protocol.values() if isinstance(value, Stored)))


def leaderboard(found: Iterable[Record]) -> list[Board]:
    """The most recently used board first, and on each the best defender first."""
    boards: dict[Hashable, tuple[Board, dict[Hashable, Standing]]] = {}
    for verdict in verdicts(found):
        lead = verdict.lead
        if lead is None or lead.attacker == NOTHING:
            continue
        head, threat = lead.head, lead.params.get("threat") or {}
        # A swept setting is the defender's own affair, unless it is part of the protocol already.
        conditions = {
            key: value
            for key, value in lead.conditions.items()
            if key not in threat and key.partition(".")[0] not in head["settings"]
        }
        protocol = tested_on(lead) | conditions
        key = (head["family"], head["headline"], frozenset(protocol.items()))
        if key not in boards:
            boards[key] = Board(head["family"], head["headline"], protocol, conditions, []), {}
        standing = boards[key][1].setdefault(_identity(lead), Standing(verdict, lead))
        standing.campaigns.add(head["id"])
        standing.untested &= verdict.untested
        if lead.merit < standing.lead.merit:
            standing.verdict, standing.lead = verdict, lead
    for board, standings in boards.values():
        board.standings = sorted(standings.values(), key=lambda standing: -standing.lead.merit)
    return [board for board, _ in boards.values()]


def _identity(record: Record) -> Hashable:
    """Two models may share a label, so a defender is known by its settings and by what it was trained on."""
    others = (record.roles.attack, *record.roles.protocol, "attacks", "own_threat", "source", "seed")
    own = {key: value for key, value in record.params.items() if key not in others}
    trained_on = {key: value for key, value in record.protocol.items() if key.startswith("data.train")}
    return frozenset((flatten(record.defender | own) | trained_on).items())
