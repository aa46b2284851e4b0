"""Comparing two campaigns cell by cell, and within a cell sample by sample."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from quintain.core.errors import QuintainError
from quintain.core.metrics import dependence, difference
from quintain.core.work import Json
from quintain.db import results
from quintain.db.artifacts import Artifacts
from quintain.db.database import Database
from quintain.db.history import formatting
from quintain.db.history.lookup import Condition, several
from quintain.db.history.records import Record, flatten, records, resolve
from quintain.db.history.verdicts import tested_on, verdicts
from quintain.db.schema import campaigns

_Scores = dict[str, dict[int, float]]
"""By metric and sample."""


@dataclass
class Comparison:
    a: Json
    b: Json
    """The campaigns, as `records.heads` gives them."""
    rows: list[Json]
    """One for each metric of each pair of cells. `value` is B − A."""
    warnings: list[str]
    changes: dict[str, tuple[str, str]]
    """The other settings that differ between paired cells."""
    unjudged: int
    """Cells that A finished and B did not, which may hide a regression."""

    @property
    def regressions(self) -> list[Json]:
        return [row for row in self.rows if row["verdict"] == "worse"]

    @property
    def by_metric(self) -> dict[str, list[Json]]:
        """The headline first."""
        found: dict[str, list[Json]] = {}
        for row in sorted(self.rows, key=lambda row: row["metric"] != self.b["headline"]):
            found.setdefault(row["metric"], []).append(row)
        return found

    @property
    def sentence(self) -> str:
        verdicts = [row["verdict"] for row in self.rows if row["metric"] == self.b["headline"]]
        metric = formatting.words(self.b["headline"])
        if not verdicts:
            return f"No pair of cells has a figure for {metric}."
        said = [f"{word} in {verdicts.count(word)}" for word in ("worse", "better") if word in verdicts]
        cells = f"{len(verdicts)} cell{'s' * (len(verdicts) > 1)}"
        if not said:
            return f"B's {metric} does not clearly differ from A's, in {cells}."
        return f"B's {metric} is clearly {' and '.join(said)} of {cells}."


def compare(
    database: Database,
    artifacts: Artifacts,
    a: str,
    b: str,
    in_a: Sequence[str] = (),
    in_b: Sequence[str] = (),
    tolerance: float = 0,
) -> Comparison:
    """B against A. `in_a` and `in_b` choose cells. A headline is `worse` if it surely fell by over `tolerance`."""
    first, second = _side(database, a, in_a), _side(database, b, in_b)
    heads = first[0].head, second[0].head
    if heads[0]["family"] != heads[1]["family"]:
        raise QuintainError(f"A {heads[0]['family']} campaign cannot be compared with a {heads[1]['family']} one.")
    pairs = list(dict.fromkeys(_paired_leads(first, second) + _pairs(first, second)))
    if not pairs:
        raise QuintainError(
            "The two have no cell at the same coordinates. Choose the cells to set side by side, "
            "as in --in-a defense=none --in-b defense=sat."
        )
    pairs.sort(key=lambda pair: pair[1].cell)
    stored = [results.scores(database, artifacts, head["id"]) for head in heads]

    found = Comparison(*heads, [], [], {}, sum(x.state == "done" and y.state != "done" for x, y in pairs))
    for pair in pairs:
        if all(cell.state == "done" for cell in pair):
            scores = [side.get(cell.summary_key, {}) for cell, side in zip(pair, stored, strict=True)]
            _add(found, *pair, scores, tolerance)
    for letter, side, paired in zip("AB", (first, second), zip(*pairs, strict=True), strict=True):
        if alone := sorted(set(side) - set(paired), key=lambda cell: cell.cell):
            shown = "; ".join(cell.describe() for cell in alone[:3])
            found.warnings.append(f"Only in {letter}: {shown}{f' and {len(alone) - 3} more' * (len(alone) > 3)}.")
        if unfinished := sum(cell.state != "done" for cell in paired):
            found.warnings.append(f"{letter} has no result for {unfinished} of the {len(pairs)} shared cells.")
    found.warnings = list(dict.fromkeys(found.warnings))
    return found


def _side(database: Database, name: str, conditions: Sequence[str]) -> list[Record]:
    found = records(database, campaigns.c.id == resolve(database, name))
    if not found:
        raise QuintainError(f"{name} is a search, which has no cells. Compare the campaigns that it ran.")
    for condition in several(conditions):
        if not (found := Condition.parse(condition).select(found)):
            raise QuintainError(f"No cell of {name} has {condition}.")
    return found


def _paired_leads(first: list[Record], second: list[Record]) -> list[tuple[Record, Record]]:
    """Each defender's worst cases. On a side with one attack, that attack is the worst case."""

    def leads(side: list[Record]) -> list[Record]:
        worst = ([cell for cell in each.cells if cell.is_worst_case] or each.attacks for each in verdicts(side))
        return [cells[0] for cells in worst if len(cells) == 1]

    return _pairs(leads(first), leads(second), by_threat=True)


def _pairs(first: list[Record], second: list[Record], by_threat: bool = False) -> list[tuple[Record, Record]]:
    """Cells at the same coordinates. One that each side holds fixed, such as its only victim, may differ.

    `by_threat` matches cells by their attack's threat, in place of its label.
    """

    def values(side: list[Record], key: str) -> list[str]:
        if by_threat and side and key == side[0].roles.attack:
            return [cell.own_threat for cell in side]
        # Where only one side sweeps a key, the other has it as a setting.
        return [formatting.text(next(iter(cell.setting(key)), None) or 0) for cell in side]

    keys = dict.fromkeys(key for cell in first + second for key in cell.coordinates)
    columns = [(values(first, key), values(second, key)) for key in keys]
    columns = [(x, y) for x, y in columns if len(set(x)) > 1 or len(set(y)) > 1]
    places = defaultdict(list)
    for index, cell in enumerate(first):
        places[tuple(x[index] for x, _ in columns)].append(cell)
    pairs = []
    for index, cell in enumerate(second):
        if waiting := places.get(tuple(y[index] for _, y in columns)):
            pairs.append((waiting.pop(0), cell))
    return pairs


def _add(found: Comparison, a: Record, b: Record, scores: list[_Scores], tolerance: float) -> None:
    differing = _differences(a.protocol, b.protocol)
    warnings = []
    for subject, is_threat in (("The data differ", False), ("The threat differs", True)):
        said = [f"{key} {x} → {y}" for key, (x, y) in differing.items() if key.startswith("threat") == is_threat]
        warnings += [f"{subject}: {'; '.join(said)}."] * bool(said)
    if (a.is_worst_case or b.is_worst_case) and set(a.params.get("attacks", ())) != set(b.params.get("attacks", ())):
        warnings.append("The worst cases are over different attacks.")
    same_samples = all(key.startswith("threat") for key in _differences(tested_on(a), tested_on(b)))
    changed = _differences(flatten(a.params), flatten(b.params))
    found.changes |= {key: change for key, change in changed.items() if key not in differing}

    place = {key: _both(a.coordinates.get(key), b.coordinates.get(key)) for key in a.coordinates | b.coordinates}
    for name, later in b.metrics.items():
        earlier = a.metrics.get(name)
        if earlier is None or earlier["value"] is None or later["value"] is None:
            continue
        paired = _paired(earlier, later, *(side.get(name, {}) for side in scores)) if same_samples else None
        row = paired or _unpaired(earlier, later)
        headline = name == b.head["headline"]
        if headline and paired and row["n"] < max(earlier["n"], later["n"]):
            warnings.append(f"Only the {row['n']} samples that both judged are compared.")
        verdict = _verdict(row, headline, tolerance)
        found.rows.append(
            {**place, "metric": name, **row, "paired": bool(paired), "verdict": verdict, "unit": later["unit"]}
        )
    found.warnings += warnings


def _paired(earlier: Json, later: Json, a: dict[int, float], b: dict[int, float]) -> Json | None:
    """None where so few samples are shared that the two whole sets say more."""
    shared = [sample for sample in a if sample in b]
    if not shared or 2 * len(shared) < min(len(a), len(b)):
        return None
    first, second = [a[sample] for sample in shared], [b[sample] for sample in shared]
    widening = dependence([(earlier, list(a.values())), (later, list(b.values()))])
    change = difference("", first, second, widening).model_dump(include={"value", "low", "high", "n"})
    return {"a": statistics.fmean(first), "b": statistics.fmean(second), **change}


def _unpaired(a: Json, b: Json) -> Json:
    """From the two intervals, by Newcombe's (1998) square-and-add rule."""
    value, low, high = b["value"] - a["value"], None, None
    if None not in (a["low"], a["high"], b["low"], b["high"]):
        low = value - math.hypot(b["value"] - b["low"], a["high"] - a["value"])
        high = value + math.hypot(b["high"] - b["value"], a["value"] - a["low"])
    return {"a": a["value"], "b": b["value"], "value": value, "low": low, "high": high, "n": min(a["n"], b["n"])}


def _verdict(row: Json, headline: bool, tolerance: float) -> str:
    """Only the headline is known to be better when higher."""
    margin = tolerance if headline else 0
    if row["high"] is not None and row["high"] < -margin:
        return "worse" if headline else "lower"
    if row["low"] is not None and row["low"] > margin:
        return "better" if headline else "higher"
    return "unclear"


def _differences(a: Json, b: Json) -> dict[str, tuple[str, str]]:
    def shown(side: Json, key: str) -> str:
        return formatting.text(side[key]) if key in side else "unset"

    return {key: (shown(a, key), shown(b, key)) for key in a | b if a.get(key) != b.get(key)}


def _both(a: object, b: object) -> object:
    return b if a is None or a == b else a if b is None else f"{formatting.text(a)} → {formatting.text(b)}"
