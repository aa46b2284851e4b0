"""Finding cells across campaigns."""

import datetime
import functools
import math
import operator
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from quintain.core import doubts
from quintain.core.campaign import NOTHING, PUBLIC_COORDINATES
from quintain.core.errors import QuintainError, suggest
from quintain.core.work import Json
from quintain.db.campaigns import rows
from quintain.db.database import Database, now
from quintain.db.history import formatting
from quintain.db.history.records import Record, Where, flatten, records
from quintain.db.history.verdicts import tested_on, verdicts
from quintain.db.schema import ESTIMATE, campaigns, metrics

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_AND = re.compile(r"(?:[,;]|&&?|\sand\s)(?![^(]*\))(?=\s*[\w.-]+\s*(?:!=|[=<>])|\s*$)", re.IGNORECASE)
_UNITS = {"h": "hours", "d": "days", "w": "weeks"}

Moment = str | datetime.date | None


@dataclass(frozen=True)
class Condition:
    """A test of one setting, such as `threat.eps<=8/255` or `defense=sat*`."""

    key: str
    relation: str
    wanted: str

    @classmethod
    def parse_all(cls, written: str | Sequence[str]) -> list["Condition"]:
        """One text may join several with a comma, a semicolon or `and`."""
        return [cls.parse(part) for text in several(written) for part in _AND.split(text) if part.strip()]

    @classmethod
    def parse(cls, written: str) -> "Condition":
        match = re.fullmatch(r"""\s*([^\s=!<>]+)\s*(!=|<=|>=|==?|<|>)\s*(["']?)(.*?)\3\s*""", written, re.DOTALL)
        # A label such as sat(high=4) has its signs in brackets. Any other is a second condition, or a misspelt sign.
        if not match or not match[4] or re.search(r"[=<>]| or ", "" if match[3] else re.sub(r"\(.*", "", match[4])):
            raise QuintainError(f"'{written}' is not a condition such as threat.eps=8/255 or data.limit>=100.")
        if match[2] in _ORDERS and _number(match[4]) is None:
            raise QuintainError(f"'{written}' needs a number after {match[2]}.")
        return cls(match[1], match[2].replace("==", "="), match[4])

    def select(self, found: list[Record]) -> list[Record]:
        """The cells that pass. One that has no such setting never does."""
        values = [record.setting(self.key) for record in found]
        if found and not any(values) and self.key not in ("victim", "attack", "defense"):
            known = {*found[0].coordinates, *flatten(found[0].params), *flatten(found[0].head["settings"])}
            raise QuintainError(f"No cell has the setting '{self.key}'. {suggest(self.key, known)}")
        negated = self.relation == "!="
        recall = functools.cache(self._holds)

        def holds(value: Any) -> bool:
            return recall(value) if isinstance(value, str) else self._holds(value)

        return [record for record, own in zip(found, values, strict=True) if own and any(map(holds, own)) != negated]

    def _holds(self, value: Any) -> bool:
        number = _number(self.wanted)
        if type(value) in (int, float) and number is not None:
            if math.isclose(value, number, rel_tol=1e-9):
                return "=" in self.relation
            return self.relation in _ORDERS and _ORDERS[self.relation](value, number)
        if self.relation in _ORDERS:
            return False
        if isinstance(value, dict):  # A method goes by its name, and files by the folder they came from.
            origin = str(value.get("origin", ""))
            inner = (each for each in value.values() if isinstance(each, dict))
            names = [value.get("name"), origin, origin.rpartition("/")[2], *inner]
            return any(self._holds(name) for name in names if name)
        return matches(self.wanted, "null" if value is None else formatting.text(value))


@dataclass(frozen=True)
class Filter:
    family: str | None = None
    name: str | None = None
    victim: str | None = None
    attack: str | None = None
    defense: str | None = None
    where: str | Sequence[str] = ()
    tag: str | Sequence[str] = ()
    since: Moment = None
    until: Moment = None
    metric: str | None = None
    strongest: bool = False
    """Single attacks only, the strongest first."""
    trials: bool = False
    """Include the campaigns that searches ran."""
    data: str | None = None
    threat: str | None = None
    """Parts of the data's name, and of the threat as tables word it."""
    best: bool = False
    """Each defender's verdict only. Among those of one data set and threat, the best first and those in doubt last."""

    def scope(self) -> list[Where]:
        """What SQL can say of the campaigns."""
        c = campaigns.c
        scope: list[Where] = [] if self.trials else [c.search_id.is_(None)]
        if self.family:
            scope.append(c.family == self.family.lower())
        if self.since:
            scope.append(c.submitted_at >= _moment(self.since, end=False))
        if self.until:
            scope.append(c.submitted_at < _moment(self.until, end=True))
        return scope

    def admits(self, head: Json) -> bool:
        tagged = all(any(matches(wanted, tag) for tag in head["tags"]) for wanted in several(self.tag))
        return tagged and (not self.name or matches(self.name, head["name"]))

    def fits(self, record: Record) -> bool:
        """Whether a cell has the data and the threat."""
        if self.data and not matches(f"*{self.data}*", record.data):
            return False
        return not self.threat or all(matches(f"* {word} *", f" {record.threat} ") for word in self.threat.split())

    def conditions(self) -> list[Condition]:
        named = {"victim": self.victim, "attack": self.attack, "defense": self.defense}
        fixed = [Condition(key, "=", wanted) for key, wanted in named.items() if wanted]
        return [*Condition.parse_all(self.where), *fixed]


def find_cells(database: Database, filters: Filter, every_metric: bool = True) -> list[Record]:
    """The finished cells that pass the filters, newest first. Short of every metric, each has the one to show."""
    conditions = filters.conditions()
    wanted = metrics.c.metric == filters.metric if filters.metric else metrics.c.position == 0
    brief = filters.metric or not every_metric
    chosen = wanted | (metrics.c.metric == campaigns.c.headline) if brief else None
    found = records(database, *filters.scope(), metric=chosen)
    admitted = {campaign for campaign, head in {r.head["id"]: r.head for r in found}.items() if filters.admits(head)}
    # Each is asked of every cell, so that a key is called unknown only if none has it.
    passed = [set(condition.select(found)) for condition in conditions]
    leads = {each.lead: each for each in verdicts(found)} if filters.best else {}
    found = [r for r in found if r.metrics and r.head["id"] in admitted and all(r in each for each in passed)]
    found = list(filter(filters.fits, found))
    if filters.best:
        found = [r for r in found if r in leads and r.attacker != NOTHING and not r.is_control]
        tests: dict[Hashable, int] = {}
        order = {record: tests.setdefault(_test_of(record), len(tests)) for record in found}
        found.sort(key=lambda record: (order[record], bool(leads[record].doubts), -record.merit))
    if filters.metric and found:
        found = [record for record in found if filters.metric in record.metrics]
        if not found:
            _check_metric(database, filters.metric)
    if filters.strongest:
        found = [record for record in found if record.score and record.is_attack]
        found.sort(key=lambda record: record.merit)
    return found


def _test_of(record: Record) -> Hashable:
    """What two verdicts must share to be ranked. A campaign's own settings may differ, as they are the defender's."""
    amounts = (record.coordinates.get(key) for key, kind in PUBLIC_COORDINATES.items() if kind is float)
    return record.head["family"], frozenset(tested_on(record).items()), *amounts


def metric_rows(found: list[Record], metric: str | None = None) -> list[Json]:
    """A row for each metric of each cell, as `results` has them, with the campaign's name, tags and time."""
    table = []
    for record in found:
        head = record.head
        place = {"campaign": head["id"], **{key: head[key] for key in ("name", "family", "tags", "submitted_at")}}
        place |= {**record.coordinates, "knowledge": record.knowledge}
        table += [
            place | {key: row[key] for key in ESTIMATE} | {"doubts": doubts.about(row["metric"], record.doubts)}
            for row in record.metrics.values()
            if metric in (None, row["metric"])
        ]
    return table


def matches(pattern: str, text: str) -> bool:
    """Equal but for letter case, where `*` stands for anything."""
    first, *rest = pattern.casefold().split("*")
    text = text.casefold()
    if not rest or not text.startswith(first):
        return text == first
    position = len(first)
    for part in rest[:-1]:
        if (position := text.find(part, position)) < 0:
            return False
        position += len(part)
    return text[position:].endswith(rest[-1])


def _check_metric(database: Database, metric: str) -> None:
    known = [row["metric"] for row in rows(database, sa.select(metrics.c.metric).distinct())]
    if metric not in known:
        raise QuintainError(f"No cell has the metric '{metric}'. {suggest(metric, known)}")


def several(value: str | Sequence[str]) -> Sequence[str]:
    return [value] if isinstance(value, str) else value


@functools.lru_cache(maxsize=64)
def _number(written: str) -> float | None:
    try:
        above, slash, below = written.partition("/")
        return float(above) / (float(below) if slash else 1)
    except (ValueError, ZeroDivisionError):
        return None


def _moment(value: str | datetime.date, end: bool) -> datetime.datetime:
    """In UTC. A time without a zone is local, and a bare date at the `end` includes its whole day."""
    written = str(value).strip()
    try:
        if ago := re.fullmatch(r"(\d+)\s*([hdw])", written.lower()):
            return now() - datetime.timedelta(**{_UNITS[ago[2]]: int(ago[1])})
        moment = datetime.datetime.fromisoformat(written) + datetime.timedelta(days=end and len(written) <= 10)
        return moment.astimezone(datetime.UTC).replace(tzinfo=None)
    except (ValueError, OverflowError):
        raise QuintainError(f"'{written}' is not a date such as 2027-01-31, or an age such as 12h, 7d or 2w.") from None
