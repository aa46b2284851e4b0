"""Comparing two campaigns cell by cell, and within a cell sample by sample."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from quintain.core import doubts
from quintain.core.errors import QuintainError, suggest
from quintain.core.work import Json
from quintain.core.worst_case import Scores
from quintain.db import results
from quintain.db.artifacts import Artifacts
from quintain.db.database import Database
from quintain.db.history import differences, formatting
from quintain.db.history.lookup import Condition
from quintain.db.history.records import Record, flatten, records, resolve
from quintain.db.history.verdicts import Verdict, tested_on, verdicts
from quintain.db.schema import campaigns

_Pair = tuple[Record, Record]
_DOUBTED = "in doubt"
_HARDER_IF_LARGER = ("threat.eps", "threat.budget")


@dataclass
class Comparison:
    a: Json
    b: Json
    """The campaigns, as `records.heads` gives them."""
    judged: tuple[str, ...]
    """The metrics that can be `worse` or `better`: the headline, and any that was asked for."""
    rows: list[Json] = field(default_factory=list)
    """One for each metric of each pair of cells. `value` is B − A."""
    warnings: list[str] = field(default_factory=list)
    changes: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The other settings that differ between paired cells."""
    objections: list[str] = field(default_factory=list)
    """Why B would not pass a gate: a regression, a doubt or a missing result."""
    unlike: list[str] = field(default_factory=list)
    """How B was put to another test than A, which may hide a regression."""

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
    def caveat(self) -> str:
        """Why a judged row is `unclear` although its interval excludes zero, if one is."""
        unclear = (row for row in self.rows if row["metric"] in self.judged and row["verdict"] == "unclear")
        if not any(map(differences.clear_sign, unclear)):
            return ""
        return "Verdicts allow for the number of cells and any tolerance, so an interval without zero can be unclear."

    @property
    def sentence(self) -> str:
        return " ".join(map(self._sentence, self.judged))

    def _sentence(self, name: str) -> str:
        found, metric = [row["verdict"] for row in self.rows if row["metric"] == name], formatting.words(name)
        if not found:
            return f"No pair of cells has a figure for {metric}."
        said = [f"clearly {word} in {found.count(word)}" for word in ("worse", "better") if word in found]
        said += [f"different but in doubt in {found.count(_DOUBTED)}"] * (_DOUBTED in found)
        cells = f"{len(found)} cell{'s' * (len(found) > 1)}"
        if not said:
            return f"B's {metric} does not clearly differ from A's, in {cells}."
        return f"B's {metric} is {' and '.join(said)} of {cells}."


def compare(
    database: Database,
    artifacts: Artifacts,
    a: str,
    b: str,
    in_a: Sequence[str] = (),
    in_b: Sequence[str] = (),
    tolerance: float = 0,
    metric: str | None = None,
) -> Comparison:
    """B against A. `in_a` and `in_b` choose cells. The headline, and `metric`, may fall by `tolerance`."""
    first, second = _side(database, a, in_a), _side(database, b, in_b)
    heads = first[0].head, second[0].head
    if heads[0]["family"] != heads[1]["family"]:
        raise QuintainError(f"A {heads[0]['family']} campaign cannot be compared with a {heads[1]['family']} one.")
    leads = _paired_leads(first, second)
    pairs = sorted({*leads, *_pairs(first, second)}, key=lambda pair: (pair[1].cell, pair[0].cell))
    if not pairs:
        raise QuintainError(
            "The two have no cell at the same coordinates. Choose the cells to set side by side, "
            "as in --in-a defense=none --in-b defense=sat."
        )
    found = Comparison(*heads, tuple(dict.fromkeys(filter(None, (heads[1]["headline"], metric)))))
    stored = [results.scores(database, artifacts, head["id"]) for head in heads]
    measured = [
        (pair, row)
        for pair in pairs
        if all(cell.state == "done" for cell in pair)
        for row in _rows(
            found, *pair, *(side.get(cell.summary_key, {}) for cell, side in zip(pair, stored, strict=True))
        )
    ]
    _judge(found, measured, set(leads), tolerance)
    _doubt_gains(measured, verdicts(first) + verdicts(second), stored)
    if metric and metric not in found.by_metric:
        raise QuintainError(f"The two share no metric '{metric}'. {suggest(metric, found.by_metric)}")
    _object(found, second)
    found.unlike = list(dict.fromkeys(text for pair in leads for text in _unlike(*pair)))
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
    for condition in Condition.parse_all(conditions):
        if not (found := condition.select(found)):
            raise QuintainError(f"No cell of {name} has {condition.key}{condition.relation}{condition.wanted}.")
    return found


def _paired_leads(first: list[Record], second: list[Record]) -> list[_Pair]:
    """Each defender's worst cases. On a side with one attack, that attack is the worst case."""

    def leads(side: list[Record]) -> list[Record]:
        worst = ([cell for cell in each.cells if cell.is_worst_case] or each.attacks for each in verdicts(side))
        return [cells[0] for cells in worst if len(cells) == 1]

    return _pairs(leads(first), leads(second), by_threat=True)


def _pairs(first: list[Record], second: list[Record], by_threat: bool = False) -> list[_Pair]:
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


def _rows(found: Comparison, a: Record, b: Record, of_a: dict[str, Scores], of_b: dict[str, Scores]) -> Iterator[Json]:
    """A row for each metric that both cells have. What else differs between them is added to `found`."""
    differing = _differences(a.protocol, b.protocol)
    warnings = found.warnings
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
        scores = (side.get(name, {}) if same_samples else {} for side in (of_a, of_b))
        row = differences.between(earlier, later, *scores)
        if name == b.head["headline"] and row["paired"] and row["n"] < max(earlier["n"], later["n"]):
            warnings.append(f"Only the {row['n']} samples that both judged are compared.")
        yield {**place, "metric": name, **row, "verdict": "unclear", "unit": later["unit"]}


def _judge(found: Comparison, measured: list[tuple[_Pair, Json]], leads: set[_Pair], tolerance: float) -> None:
    """Give each row its verdict. The judged metrics share one error, and worst cases get half of each one's."""
    families = Counter((row["metric"], pair in leads) for pair, row in measured)
    shares = Counter(name for name, _ in families)
    fallen: Counter[str] = Counter()
    for (a, b), row in measured:
        name, judged = row["metric"], row["metric"] in found.judged
        tests = families[name, (a, b) in leads] * shares[name] * (len(found.judged) if judged else 1)
        sign = differences.clear_sign(row, tolerance * judged, tests)
        row["doubts"] = doubts.about(name, b.doubts)
        better = b.metrics[name]["better"] or ("higher" if name == b.head["headline"] else None)
        if judged and better and sign:
            worse = (sign > 0) == (better == "lower")
            fallen[name] += worse
            # To call B worse is to call A better.
            doubted = bool(doubts.about(name, a.doubts)) and not row["doubts"] if worse else row["doubts"]
            row["verdict"] = _DOUBTED if doubted else "worse" if worse else "better"
        elif sign:
            row["verdict"] = "higher" if sign > 0 else "lower"
        if judged and not better:
            found.objections.append(f"Neither a higher nor a lower {formatting.words(name)} is known to be better.")
        found.rows.append(row)
    found.objections += [
        f"B's {formatting.words(name)} is clearly behind A's in {count} cell{'s' * (count > 1)}."
        for name, count in (+fallen).items()
    ]


def _doubt_gains(
    measured: list[tuple[_Pair, Json]], found: list[Verdict], stored: list[dict[str, dict[str, Scores]]]
) -> None:
    """A worst case is not better where its gain rests on attacks that are in doubt."""
    led = {each.lead: each for each in found}
    for (a, b), row in measured:
        if row["verdict"] == "better" and row["metric"] == b.head["headline"] and a in led and b in led:
            after = stored[1].get(b.summary_key, {}).get(row["metric"], {}) if row["paired"] else {}
            if attacks := differences.gain_rests_on(led[a], led[b], stored[0], after):
                row["verdict"] = _DOUBTED
                row["doubts"] = [f"The gain of the worst case rests on {' and '.join(attacks)}, in doubt on B alone."]


def _object(found: Comparison, second: list[Record]) -> None:
    """Add what keeps a regression from being ruled out."""
    if any(cell.state != "done" for cell in second) or found.judged[-1] not in found.by_metric:
        found.objections.append("A regression cannot be ruled out, since some results are missing.")
    for verdict in verdicts(second):
        cell = verdict.lead or verdict.cells[0]
        found.objections += [f"B is in doubt ({cell.describe()}): {doubt}" for doubt in verdict.doubts]
    found.objections = list(dict.fromkeys(found.objections))


def _unlike(a: Record, b: Record) -> Iterator[str]:
    before, after = (set(cell.params.get("attacks", [cell.attacker])) for cell in (a, b))
    if dropped := sorted(before - after):
        yield f"B did not meet {', '.join(dropped)}."
    for key, (x, y) in _differences(tested_on(a), tested_on(b)).items():
        shared = key in a.protocol and key in b.protocol
        harder = shared and key in _HARDER_IF_LARGER and b.protocol[key] > a.protocol[key]
        if key.startswith("threat") and (shared or key == "threat.target") and not harder:
            yield f"{key} went from {x} to {y}."


def _differences(a: Json, b: Json) -> dict[str, tuple[str, str]]:
    def shown(side: Json, key: str) -> str:
        return formatting.text(side[key]) if key in side else "unset"

    return {key: (shown(a, key), shown(b, key)) for key in a | b if a.get(key) != b.get(key)}


def _both(a: object, b: object) -> object:
    return b if a is None or a == b else a if b is None else f"{formatting.text(a)} → {formatting.text(b)}"
