"""Campaigns and cells as history reads them: many at once, each cell with the settings it ran under."""

import contextlib
import functools
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa
from pydantic_core import from_json

from quintain.core.campaign import NOTHING, PUBLIC_COORDINATES, Roles, is_nothing
from quintain.core.errors import QuintainError
from quintain.core.files import is_files
from quintain.core.work import Json
from quintain.core.worst_case import is_worst_case, own_threat
from quintain.db.campaigns import find, rows, supervised
from quintain.db.database import Database
from quintain.db.history import formatting
from quintain.db.schema import ESTIMATE, campaigns, cells, metrics

Where = sa.ColumnElement[bool]
_METRIC = (*ESTIMATE, "unit", "better")


@dataclass(eq=False)
class Record:
    """One cell."""

    head: Json
    """Its campaign, as `heads` gives it."""
    cell: int
    knowledge: str
    state: str
    summary_key: str
    coordinates: Json
    _params: str
    _warnings: str | None
    _doubts: str | None
    metrics: dict[str, Json] = field(default_factory=dict)

    @functools.cached_property
    def params(self) -> Json:
        return from_json(self._params)  # type: ignore[no-any-return]

    @property
    def warnings(self) -> list[str]:
        """Those that are not also among its `doubts`."""
        return [text for text in from_json(self._warnings or "[]") if text not in self.doubts]

    @functools.cached_property
    def doubts(self) -> list[str]:
        return from_json(self._doubts or "[]")  # type: ignore[no-any-return]

    @property
    def roles(self) -> Roles:
        return _roles(self.head["roles"])

    @property
    def attacker(self) -> str:
        return str(self.coordinates.get(self.roles.attack, ""))

    @property
    def is_worst_case(self) -> bool:
        return is_worst_case(self.attacker)

    @property
    def is_attack(self) -> bool:
        """Whether it holds one attack, and not a worst case or the attack `none`."""
        return not self.is_worst_case and self.attacker != NOTHING

    @property
    def is_control(self) -> bool:
        """Whether its attack was given nothing to do, as at a payload of 0."""
        return any(self.coordinates.get(key) == 0 for key in PUBLIC_COORDINATES)

    @property
    def own_threat(self) -> str:
        """How its attack leaves the campaign's threat, if it does."""
        return own_threat(self.params) if "own_threat" in self._params else ""

    @property
    def defender(self) -> Json:
        return {
            key: self.coordinates[key] for key in (self.roles.victim, self.roles.defense) if key in self.coordinates
        }

    @property
    def defended(self) -> bool:
        return not is_nothing(self.roles.defense, self.coordinates, self.params)

    def describe(self, coordinates: Json | None = None, only: Container[str] | None = None) -> str:
        """Its coordinates in words: all, or those given, less any whose key is not in `only`."""
        given = self.coordinates if coordinates is None else coordinates
        return formatting.place({key: given[key] for key in given if only is None or key in only}, self._methods)

    @property
    def _methods(self) -> tuple[str | None, ...]:
        return self.roles.victim, self.roles.attack, self.roles.defense

    @property
    def conditions(self) -> Json:
        return {key: value for key, value in self.coordinates.items() if key not in self._methods}

    @property
    def other_conditions(self) -> Json:
        """Those that `threat` does not word."""
        worded = " ".join(self._threat_parts)
        return {key: value for key, value in self.conditions.items() if f"{{{key}}}" not in worded}

    @property
    def score(self) -> Json | None:
        """The campaign's headline metric, if this cell measured it."""
        found = self.metrics.get(self.head["headline"])
        return found if found and found["value"] is not None else None

    @property
    def merit(self) -> float:
        """The value of `score`, negated if lower is better for the defender."""
        score = self.metrics[self.head["headline"]]
        return float(-score["value"] if score["better"] == "lower" else score["value"])

    def shown(self, metric: str | None) -> Json:
        """The metric that was asked for, or else the headline, or else its first."""
        return self.metrics.get(metric or self.head["headline"]) or next(iter(self.metrics.values()))

    @property
    def threat(self) -> str:
        """In a few words, without the settings that are rarely changed."""
        return " ".join(self._threat_parts.values())

    @functools.cached_property
    def _threat_parts(self) -> dict[str, str]:
        settings = (flatten(self.params.get(part)) for part in ("threat", *self.roles.protocol))
        words, parts = {key: formatting.text(value) for part in settings for key, value in part.items()}, {}
        for form in self.roles.threat:
            with contextlib.suppress(KeyError):
                parts[form] = form.format_map(words)
        return parts

    @property
    def data(self) -> str:
        """The test data as the campaign's file names it."""
        return _data_name(self.head["data"], self.roles.incidental)

    def setting(self, key: str) -> list[Any]:
        """What a dotted key holds: as a coordinate, in the cell's settings, or else in the campaign's.

        A method goes by its label and by its name, and a coordinate by its role too. A key's first part may be left
        out, as in `eps`.
        """
        if key == "knowledge":
            return [self.knowledge]
        if key in ("victim", "attack", "defense") and key not in self.coordinates:
            key = getattr(self.roles, key) or self.roles.victim
        if key in self.coordinates:
            method = self.params.get(key)
            return [self.coordinates[key], *([method["name"]] if isinstance(method, dict) and "name" in method else ())]
        path, settings = key.split("."), self.head["settings"]
        for layer in (self.params, settings, self.params.get("threat"), *self.params.values(), settings.get("data")):
            if found := list(_at(layer, path)):
                return found
        return []

    @functools.cached_property
    def protocol(self) -> Json:
        """The settings that make its figures mean what they do: the data and the threat, by dotted key."""
        keys = self.roles.protocol
        if "protocol" not in self.head:
            self.head["protocol"] = flatten({key: self.head["settings"].get(key) for key in keys})
        found = dict(self.head["protocol"])
        own = {key: value for key, value in self.coordinates.items() if key.partition(".")[0] in keys}
        own |= {key: self.params[key] for key in keys if key in self.params}
        for key in own:
            found = {other: value for other, value in found.items() if not f"{other}.".startswith(f"{key}.")}
        return found | flatten(own)


@functools.cache
def _roles(stored: str | None) -> Roles:
    return Roles.model_validate_json(stored or "{}")


@functools.lru_cache(maxsize=1024)
def _data_name(written: str | None, incidental: tuple[str, ...]) -> str:
    """Its first path or name, of a path the last two parts."""
    settings = flatten(from_json(written or "null"), "data")
    names = {key: value[0] if isinstance(value, tuple) else value for key, value in settings.items()}
    keys = [key for key, value in names.items() if isinstance(value, str) and not key.startswith(incidental)]
    first = min(keys, key=lambda key: {"test", "path", "name"}.isdisjoint(key.split(".")), default=None)
    return "/".join([part for part in names[first].split("/") if part.strip(".")][-2:]) if first else ""


def heads(database: Database, *where: Where) -> list[Json]:
    """Campaigns, newest first. `settings` holds every setting, at the first point of any sweep."""
    c = campaigns.c
    columns = c["id", "name", "family", "state", "headline", "search_id", "submitted_at", "finished_at", "mlflow_run"]
    query = sa.select(*columns, c.resolved[0].as_string().label("settings"), sa.cast(c.roles, sa.Text).label("roles"))
    query = query.add_columns(sa.cast(c.document["data"], sa.Text).label("data"), supervised(database))
    found = rows(database, query.where(*where).order_by(c.submitted_at.desc(), c.id))
    for head in found:
        head["settings"] = from_json(head["settings"] or "{}")
        head["tags"] = head["settings"].get("tags", [])
    return found


def records(database: Database, *where: Where, metric: Where | None = None) -> list[Record]:
    """The cells of some campaigns, newest campaign first, with all their metrics or those that `metric` picks."""
    owners = {head["id"]: head for head in heads(database, *where)}
    found: dict[str, dict[int, Record]] = {campaign: {} for campaign in owners}
    # As text, since most searches of the history never look at the settings, and many cells have the same coordinates.
    texts = (sa.cast(cells.c[name], sa.Text) for name in ("coordinates", "params", "warnings", "doubts"))
    parsed = functools.cache(from_json)
    table = sa.select(*cells.c["campaign_id", "cell", "knowledge", "state", "summary_key"], *texts).join(campaigns)
    measured = sa.select(*metrics.c["campaign_id", "cell", *_METRIC])
    measured = measured.join(campaigns, campaigns.c.id == metrics.c.campaign_id).order_by(metrics.c.position)
    with database.read() as connection:
        for campaign, cell, knowledge, state, key, place, *rest in connection.execute(
            table.where(*where).order_by(cells.c.cell)
        ).all():
            if campaign in owners:  # One may have been submitted since the first read.
                head = owners[campaign]
                found[campaign][cell] = Record(head, cell, knowledge, state, key, parsed(place), *rest)
        chosen = measured.where(*where, sa.true() if metric is None else metric)
        for campaign, cell, *values in connection.execute(chosen).all():
            if campaign in owners and (record := found[campaign].get(cell)):
                record.metrics[values[0]] = dict(zip(_METRIC, values, strict=True))
    return [record for table in found.values() for record in table.values()]


def resolve(database: Database, name: str) -> str:
    """A campaign's id. Beyond what `find` takes, `X~N` is the Nth finished campaign of X's name before X."""
    if not name:  # It would be the start of every id.
        raise QuintainError("A campaign's id or name cannot be empty.")
    earlier = re.fullmatch(r"(.+)~(\d{1,9})", name, re.DOTALL)
    if not earlier or heads(database, campaigns.c.name == name):
        return find(database, name)
    [latest] = heads(database, campaigns.c.id == find(database, earlier[1]))
    line = [latest["id"], *before(database, latest)]
    if int(earlier[2]) >= len(line):
        raise QuintainError(f"There is no {name}. The earliest that finished is {earlier[1]}~{len(line) - 1}.")
    return str(line[int(earlier[2])])


def before(database: Database, head: Json) -> list[str]:
    """The finished campaigns of the same name that came earlier, newest first."""
    c = campaigns.c
    query = sa.select(c.id).where(c.name == head["name"], c.state == "done", c.submitted_at < head["submitted_at"])
    query = query.where(c.search_id.is_(None), c.family == head["family"])
    return [row["id"] for row in rows(database, query.order_by(c.submitted_at.desc()))]


class Stored(str):
    """A user's files. It reads as the folder they came from, and is equal to files with the same contents."""

    digest: str
    _selection: str
    _key: str

    @classmethod
    def of(cls, files: Json) -> "Stored":
        stored = cls(f"{files['origin'].partition('?')[0].rpartition('/')[2]}@{files['manifest'][:8]}")
        stored.digest, stored._selection, stored._key = (
            files["manifest"],
            files.get("selection", ""),
            files.get("key", ""),
        )
        return stored

    def __eq__(self, other: object) -> bool:
        """A manifest knows most images only by name and size. Where the same ones were read, their contents tell."""
        if not isinstance(other, Stored) or self.digest != other.digest:
            return False
        return not self._selection or self._selection != other._selection or self._key == other._key

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.digest)


def flatten(value: Any, path: str = "") -> Json:
    """Settings by dotted key, as hashable values. Those that are not set are left out."""
    if is_files(value):
        return {path: Stored.of(value)}
    if isinstance(value, list):
        if not any(isinstance(item, dict | list) for item in value):
            return {path: tuple(value)} if value else {}
        value = value[0] if len(value) == 1 else dict(enumerate(value))
        return flatten(value, path)
    if not isinstance(value, dict):
        return {} if value is None else {path: value}
    found: Json = {}
    for key, item in value.items():
        found |= flatten(item, f"{path}.{key}" if path else str(key))
    return found


def _at(node: Any, path: list[str]) -> Iterator[Any]:
    """In a list, a step of the path is an entry's name or position, or else a key of every entry."""
    if isinstance(node, list):
        for index, item in enumerate(node):
            named = path and path[0] in (str(index), isinstance(item, dict) and item.get("name"))
            yield from _at(item, path[1:] if named else path)
    elif not path:
        yield node
    elif isinstance(node, dict) and path[0] in node:
        yield from _at(node[path[0]], path[1:])
