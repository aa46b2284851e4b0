"""Which of a plan's steps the cache holds, and why it does not hold the others."""

import functools
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from quintain.core.errors import Damaged
from quintain.core.files import is_files
from quintain.core.plan import Plan, PlannedStep
from quintain.core.work import Json
from quintain.db import queue
from quintain.db.artifacts import Artifacts
from quintain.db.campaigns import rows
from quintain.db.database import Database
from quintain.db.schema import campaigns, steps
from quintain.jobs.planning.pack_index import PackIndex

_RECENT_CAMPAIGNS = 20
_EXPLAINED_STEPS = 400
_NAMED_CHANGES = 3
_SHORT = 40


@dataclass(frozen=True)
class Reuse:
    cached: set[str]
    damaged: list[PlannedStep]
    """Those that the cache has, but whose artifacts are missing or damaged."""

    @classmethod
    def of(cls, plan: Plan, database: Database, artifacts: Artifacts) -> "Reuse":
        found = {} if plan.submission.fresh else queue.cached(database, (step.key for step in plan.steps))
        lost = artifacts.lost({name for result in found.values() for name in result.outputs.values()})
        whole = {key for key, result in found.items() if lost.isdisjoint(result.outputs.values())}
        return cls(whole, [step for step in plan.steps if step.key in found and step.key not in whole])

    def repair(self, plan: Plan, database: Database) -> Plan:
        """Have the damaged steps run again. The plan's notes, which go to the log, say so."""
        if not self.damaged:
            return plan
        with database.write() as connection:
            queue.forget(connection, [step.key for step in self.damaged])
        more = f" and {len(self.damaged) - 1} more" if len(self.damaged) > 1 else ""
        note = f"The stored result of '{self.damaged[0].title}'{more} was missing or damaged, and is computed again."
        return plan.replace(notes=(*plan.notes, note))

    def reasons(self, plan: Plan, database: Database, artifacts: Artifacts) -> list[Json]:
        """For steps that are not cached, what sets them apart from the latest steps of the same titles."""
        missing = [step for step in plan.steps if step.key not in self.cached][:_EXPLAINED_STEPS]
        earlier = {} if plan.submission.fresh else _latest_by_title(database, plan, {step.title for step in missing})
        damaged = {step.key for step in self.damaged}
        found: dict[str, Json] = {}
        for step in missing:
            old = earlier.get((step.title, step.spec.get("name")))
            if step.key in damaged:
                why = "its stored result is missing or damaged"
            elif old is None:
                continue
            elif changes := list(itertools.islice(_changes(old["job"]["spec"], step.spec, "", artifacts), 50)):
                why = "; ".join(list(dict.fromkeys(changes))[:_NAMED_CHANGES])
            elif not self.cached.issuperset(step.reads):
                continue  # The reason is that of a step which it reads.
            elif old["key"] == step.key:
                why = "its last result could not be reused, as that campaign's log says"
            elif old["job"]["reads"] != list(step.reads):
                why = "it reads other steps"
            else:
                plugins = _changes(old["resolved"][0]["plugins"], plan.resolved[0]["plugins"], "plugins", artifacts)
                why = next(plugins, "the code of Quintain or of an installed plug-in changed")
            found.setdefault(why, {"step": step.title, "campaign": old and old["campaign_id"], "why": why})
        return list(found.values())


def _latest_by_title(database: Database, plan: Plan, titles: set[str]) -> dict[tuple[str, Any], Json]:
    c = campaigns.c
    recent = sa.select(c.id, c.name, c.resolved).where(c.family == plan.family, c.search_id.is_(None))
    heads = rows(database, recent.order_by(c.submitted_at.desc()).limit(_RECENT_CAMPAIGNS)) if titles else []
    found: dict[tuple[str, Any], Json] = {}
    for head in sorted(heads, key=lambda head: head["name"] != plan.name):
        query = sa.select(*steps.c["campaign_id", "key", "title", "job"]).filter_by(
            campaign_id=head["id"], state="done"
        )
        for row in rows(database, query.where(steps.c.title.in_(titles)).order_by(steps.c.position)):
            found.setdefault((row["title"], row["job"]["spec"].get("name")), {**row, "resolved": head["resolved"]})
    return found


def _changes(old: Any, new: Any, path: str, artifacts: Artifacts) -> Iterator[str]:
    """The differences between two specs, in words, but for the steps that they read."""
    if old == new or (isinstance(new, dict) and new.keys() == {"key"}):
        return
    if is_files(old) and is_files(new):
        if (old.get("key") or old["manifest"]) != (new.get("key") or new["manifest"]):
            yield from _changed_files(*map(_stored, (old, new)), artifacts) or [f"{path} changed"]
    elif isinstance(old, dict) and isinstance(new, dict) and old.get("name") == new.get("name"):
        for key in (key for key in new if key in old):
            yield from _changes(old[key], new[key], f"{path.rpartition('.')[2]}.{key}".lstrip("."), artifacts)
    elif isinstance(old, list) and isinstance(new, list) and any(isinstance(each, dict | list) for each in new):
        for before, after in zip(old, new, strict=False):
            yield from _changes(before, after, path, artifacts)
    else:
        before, after = (json.dumps(each.get("name") if isinstance(each, dict) else each) for each in (old, new))
        yield f"{path} was {before} and is {after}" if max(len(before), len(after)) < _SHORT else f"{path} changed"


def _stored(files: Json) -> tuple[str, str]:
    return files["manifest"], files.get("packed", "")


@functools.lru_cache(maxsize=4)  # Every step of a campaign names the same files.
def _changed_files(old: tuple[str, str], new: tuple[str, str], artifacts: Artifacts) -> list[str]:
    try:
        before, after = (
            _contents(json.loads(artifacts.data(manifest)))
            | (PackIndex.load(packed, artifacts).digests() if packed else {})
            for manifest, packed in (old, new)
        )
    except Damaged:
        return []
    changes = []
    for name in sorted(before.keys() | after.keys(), key=lambda name: (name not in before or name not in after, name)):
        both = before.get(name, 0), after.get(name, 0)
        if both[0] != both[1] and (0 in both or "" not in both):  # Nothing is known of an image that was not shipped.
            change = "is new" if name not in before else "is gone" if name not in after else "changed"
            changes.append(f"{name.replace(chr(0), '$', 1).replace(chr(0), '')} {change}")
    return changes


def _contents(manifest: Json) -> Json:
    files: Json = manifest["files"] | manifest.get("sources", {}) | manifest.get("private", {})
    listed = {f"the folder {name}": each for name, each in manifest.get("folders", {}).items() if each is not None}
    return files | listed | {f"the variable {name}": each for name, each in manifest.get("variables", {}).items()}
