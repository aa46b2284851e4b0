"""Planning the cells of a campaign of victims × attacks × defenses, and the shards behind them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from quintain.core.campaign import NOTHING, WORST_CASE, Cell, Knowledge, Planner, check_labels
from quintain.core.spec import Entry
from quintain.core.steps import Needs, Ref, Step
from quintain.core.worst_case import own_threat
from quintain.tasks.querying.review import AttackRows
from quintain.tasks.querying.worst_case import WorstCaseOf

Rows = tuple[int, ...]
Baseline = dict[Hashable, tuple[Ref, ...]]
"""The shards of each attack on one victim without a defense."""


def check_entries(victims: Sequence[Entry], defenses: Sequence[Entry], attacks: Sequence[Entry]) -> None:
    check_labels("victims", victims)
    check_labels("defenses", defenses)
    check_labels("attacks", attacks, reserved=[WORST_CASE])


def per_defense(defenses: Sequence[Entry], cells_of: Callable[[int, Baseline], Iterable[Cell]]) -> list[Cell]:
    """One victim's cells, from each defense's index. `none` is planned first, so that others can be checked by it."""
    baseline: Baseline = {}
    order = sorted(range(len(defenses)), key=lambda index: defenses[index].name != NOTHING)
    found = {index: list(cells_of(index, baseline)) for index in order}
    return [cell for index in sorted(found) for cell in found[index]]


def shard_rows(rows: Sequence[int], first: int, most: int) -> list[Rows]:
    """Shards whose sizes grow from `first` to `most`, as 32, 32, 64, 128, 128, …. More rows move no boundary.

    A cheap model wants large batches, and a small campaign still spreads over several workers.
    """
    shards, start = [], 0
    while start < len(rows):
        shards.append(tuple(rows[start : start + min(max(first, start), most)]))
        start += len(shards[-1])
    return shards


def add_shards(
    planner: Planner, shards: Sequence[Rows], title: str, build: Callable[[Rows], tuple[Step, Needs]]
) -> tuple[Ref, ...]:
    """A step for each shard. The largest is scheduled first, so that no worker ends alone with one."""
    spans, start, refs = {}, 0, {}
    for rows in shards:
        spans[rows], start = f"{start + 1}-{start + len(rows)}", start + len(rows)
    for rows in sorted(shards, key=len, reverse=True):
        step, needs = build(rows)
        refs[rows] = planner.add(step, f"{title} {spans[rows]}", needs)
    return tuple(refs[rows] for rows in shards)


@dataclass
class CellGroup:
    """The cells of one victim behind one defense."""

    planner: Planner
    victim: Entry
    defense: Entry
    baseline: Baseline
    params: dict[str, Any]
    """The settings that they share, with the campaign's `threat`."""
    conditions: dict[str, Any] = field(default_factory=dict)
    """Further coordinates."""

    def __post_init__(self) -> None:
        self.params = {"victim": self.victim.dump(), "defense": self.defense.dump(), **self.params}
        self._cells: list[Cell] = []
        self._by_threat: dict[str, list[tuple[Cell, AttackRows]]] = defaultdict(list)

    def title(self, attack: str) -> str:
        return f"{attack} on {self.victim.title} + {self.defense.title}"

    def rows(self, attack: Entry, knowledge: Knowledge, **fields: Any) -> AttackRows:
        """What an attack's summary and the worst case need to know of it."""
        undefended = self.baseline.get((attack.title, *self.conditions.values()), ())
        own = () if self.defense.name == NOTHING else undefended
        return AttackRows(adaptive=knowledge == "adaptive", undefended=own, **fields)

    def add(
        self,
        attack: Entry,
        knowledge: Knowledge,
        summary: Ref,
        samples: tuple[Ref, ...],
        rows: AttackRows | None,
        /,
        **params: Any,
    ) -> None:
        """An attack's cell. The attack `none` has no `rows`, since it is no part of any worst case.

        Among `params`, `own_threat` holds the limits in which the attack leaves the campaign's threat.
        """
        params = {"attack": attack.dump(), **{key: value for key, value in params.items() if value}}
        self._cells.append(self._cell(attack.title, knowledge, summary, samples, params))
        if rows:
            self._by_threat[own_threat(params)].append((self._cells[-1], rows))
            if self.defense.name == NOTHING:
                self.baseline[attack.title, *self.conditions.values()] = rows.shards

    def cells(self, worst_case: type[WorstCaseOf]) -> list[Cell]:
        """Those added, led by a worst case for each threat that several attacks share. The campaign's comes first."""
        leading = []
        for threat, members in sorted(self._by_threat.items()):
            if len(members) > 1:
                cells, rows = zip(*members, strict=True)
                label = f"{WORST_CASE}({threat})" if threat else WORST_CASE
                params: dict[str, Any] = {"attacks": [cell.coordinates["attack"] for cell in cells]}
                params |= {"own_threat": cells[0].params["own_threat"]} if threat else {}
                if "budget" in self.params["threat"]:  # An attack may have a larger one of its own.
                    params["threat"] = self.params["threat"] | {"budget": max(each.budget for each in rows)}
                knowledge = min(cell.knowledge for cell in cells)  # In the alphabet, the most informed comes first.
                summary = self.planner.add(worst_case(attacks=rows), self.title(label))
                leading.append(self._cell(label, knowledge, summary, (), params))
        return leading + self._cells

    def _cell(
        self, attack: str, knowledge: Knowledge, summary: Ref, samples: tuple[Ref, ...], params: dict[str, Any]
    ) -> Cell:
        place = {"victim": self.victim.title, "attack": attack, "defense": self.defense.title, **self.conditions}
        params = self.params | params
        params["threat"] = params["threat"] | params.get("own_threat", {})
        return Cell(coordinates=place, knowledge=knowledge, params=params, summary=summary, samples=samples)
