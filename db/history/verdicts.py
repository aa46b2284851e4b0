"""Verdicts: the worst case of each defender, under each threat and condition of a campaign."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from quintain.core.campaign import NOTHING
from quintain.core.doubts import CellDoubts, of_worst_case
from quintain.core.live import is_id
from quintain.core.work import Json
from quintain.db.history import formatting
from quintain.db.history.records import Record, flatten


@dataclass(eq=False)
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
    def side_effects(self) -> list[Json]:
        """What else was measured on unattacked samples, such as how many a detector rejects."""
        measured = self.lead.metrics.values() if self.lead else ()
        return [row for row in measured if row["metric"].startswith("clean_")][1:]

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(warning for cell in self.cells for warning in cell.warnings))

    @property
    def doubts(self) -> list[str]:
        """Why the figure of `lead` may flatter the defender."""
        counted = (cell for cell in self.cells if cell.attacker != NOTHING)
        return of_worst_case([CellDoubts(cell.is_worst_case, cell.state == "done", cell.doubts) for cell in counted])

    @property
    def attacked_by(self) -> str:
        """In words, what the figure of `lead` is the result of."""
        lead = self.lead
        if lead and lead.is_worst_case:
            return f"in the worst case over {len(lead.params.get('attacks', self.attacks))} attacks"
        finished = sum(bool(cell.score) for cell in self.attacks)
        others = f", the strongest of {finished}" if finished > 1 else ""
        return f"under {lead.attacker}{others}" if lead else ""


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


def identity(record: Record) -> Json:
    """Two models may share a label, so a defender is known by its settings and by what it was trained on."""
    others = (record.roles.attack, *record.roles.protocol, "attacks", "own_threat", "source", "seed")
    own = {key: value for key, value in record.params.items() if key not in others}
    trained_on = {key: value for key, value in record.protocol.items() if key.startswith("data.train")}
    return flatten(record.defender | own) | trained_on


def differing_keys(settings: list[Json]) -> set[str]:
    keys = {key for own in settings for key in own}
    return {key for key in keys if len({own.get(key) for own in settings}) > 1}


def distinctions(found: Iterable[Record], settings: bool = False) -> dict[Record, str]:
    """What tells each cell's defender from others of its label. With `settings`, all of its defense's too."""
    alike: dict[Hashable, dict[Record, Json]] = defaultdict(dict)
    for record in found:
        alike[record.head["family"], *record.defender.values()][record] = identity(record)
    described = {}
    for group in alike.values():
        differing = differing_keys(list(group.values()))
        for record, own in group.items():
            defense = f"{record.roles.defense or record.roles.victim}."
            whole = {key for key in own if settings and key.startswith(defense) and own[key] is not False}
            whole.discard(f"{defense}name")
            shown = {key.removeprefix(defense): own[key] for key in own if key in differing | whole}
            lasting = {key: value for key, value in shown.items() if not is_id(value)}
            parts = formatting.place(lasting), f"as in memory for {record.head['id']}" * (lasting != shown)
            described[record] = " · ".join(filter(None, parts))
    return described
