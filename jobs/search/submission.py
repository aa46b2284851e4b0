"""Checking a search file and turning it into a job, before anything runs."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ValidationError

from quintain.core import seeds
from quintain.core.errors import QuintainError, SettingError
from quintain.core.files import digest
from quintain.core.keys import without_paths
from quintain.core.plan import Job, Plan, Shipped
from quintain.core.work import Json
from quintain.db import searches
from quintain.db.database import Database
from quintain.db.searches import Trial
from quintain.jobs.planning.document import JobFile, Source, overridden
from quintain.jobs.planning.planner import explain
from quintain.jobs.search import measuring
from quintain.jobs.search.spec import Range, Search, SearchConfig

Planning = Callable[[JobFile, Shipped], Plan]
"""Plans a campaign, adding the files that it ships to the mapping."""

_DOTTED = ("set", "space", "baseline")
_SMALLEST_STAGE = 8
_TRIES = 30


def prepare(
    source: Source, overrides: Mapping[str, Any], plan: Planning, database: Database
) -> tuple[Job, SearchConfig, list[Trial]]:
    """What to queue, with the trials that it inherits from earlier searches."""
    document, search = _load(source, overrides)
    if isinstance(search.campaign, str):
        base = JobFile.load(document.folder / search.campaign, search.set)
    else:
        base = JobFile(overridden({"name": search.name, **search.campaign}, search.set), "campaign", document.folder)
    files: Shipped = {}

    def planned(changes: Json) -> Plan:
        return plan(JobFile(overridden(base.content, changes), base.origin, base.folder), files)

    try:
        default = planned({**search.baseline, "data.part": "test"})
        params, sample = _first_accepted(search, planned)
        for each in (default, sample):
            measuring.check_scopes(search, each.cells)
        if sample.size_key in search.space or "data.part" in search.space:
            raise SettingError("space", f"a search sets data.part and {sample.size_key} itself.")
        # A choice may name a file, or read other images of a folder, which only this machine can ship.
        parts = ("validation", "test") if any("selection" in stored for stored in files.values()) else ("validation",)
        for key, values in search.space.items():
            named = (each for each in values.choice or () if isinstance(each, str | dict | list))
            for value, part in itertools.product(named, parts):
                with contextlib.suppress(QuintainError):
                    planned({**params, key: value, "data.part": part})
    except QuintainError as error:
        raise QuintainError(f"{document.origin}: {error}") from error

    sizes = _sizes(search, sample, lambda size: planned({**params, "data.part": "validation", sample.size_key: size}))
    # Earlier trials count only if they were of the same files and models, as keys know them.
    models = sorted({model for step in default.steps for model in step.models})
    known = [without_paths(files), models, sample.provenance["versions"], sample.submission.installed]
    identity = [base.content, *known, search.dump()["objective"], search.dump()["constraints"], sizes]
    fingerprint = digest([*identity, sorted(search.space)])
    inherits = search.history and not sample.submission.fresh
    inherited = _inherited(search, searches.earlier_trials(database, fingerprint)) if inherits else []
    priority = sample.priority if search.priority is None else search.priority
    config = SearchConfig(
        search=search,
        objectives=[{"name": n, "mode": o.mode} for n, o in zip(search.names, search.objective, strict=True)],
        campaign=base.content,
        folder=str(base.folder),
        files=files,
        submission=sample.submission,
        size_key=sample.size_key,
        sizes=sizes,
        inherited=len(inherited),
        priority=priority,
        execution=sample.execution,
    )
    inputs = {request: stored["manifest"] for request, stored in files.items() if "manifest" in stored}
    job = Job(
        name=search.name,
        headline=search.names[0],
        priority=priority,
        document=document.content,
        provenance={**sample.provenance, "inputs": inputs, "fingerprint": fingerprint},
        notes=(f"Trials run on {', then '.join(map(str, sizes))} validation samples.",) if sizes[0] else (),
    )
    return job, config, inherited


def _load(source: Source, overrides: Mapping[str, Any]) -> tuple[JobFile, Search]:
    """An override that names no key of a search file is meant for its campaign."""
    own = {key: value for key, value in overrides.items() if key.partition(".")[0] in Search.model_fields}
    dotted = {key: own.pop(key) for key in list(own) if key.startswith(tuple(f"{name}." for name in _DOTTED))}
    dotted |= {f"set.{key}": value for key, value in overrides.items() if key not in own and key not in dotted}
    document = JobFile.load(source, own)
    for key, value in dotted.items():
        section, _, rest = key.partition(".")
        if isinstance(document.content.setdefault(section, {}), dict):
            document.content[section] |= {rest: overridden({}, {"value": value})["value"]}
    if not document.is_search:
        raise QuintainError(f"{document.origin} has no `space`, so it is no search. To run it, use `quintain run`.")
    try:
        return document, Search(**document.content)
    except ValidationError as error:
        raise QuintainError(f"{document.origin}: " + "\n".join(map(explain, error.errors()))) from None


def _first_accepted(search: Search, planned: Callable[[Json], Plan]) -> tuple[Json, Plan]:
    """Some point of the space with its plan. A misspelt key makes the campaign refuse them all."""
    rng = seeds.stream(search.seed, "probe")

    def draw(values: Range) -> Any:
        if values.points:
            return values.points[int(rng.integers(len(values.points)))]
        (low, high), share = values.ends, rng.random()
        return low * (high / low) ** share if values.loguniform else low + (high - low) * share

    for _ in range(_TRIES):
        params = {key: draw(values) for key, values in search.space.items()}
        try:
            return params, planned({**params, "data.part": "validation"})
        except QuintainError as error:
            refusal = error
    raise SettingError("space", f"the campaign refused {_TRIES} draws from it. The last: {refusal}")


def _sizes(search: Search, full: Plan, planned: Callable[[int], Plan]) -> list[int | None]:
    """The number of samples at each stage. Each ends at a shard's boundary, so a promoted trial redoes nothing."""
    limit: Any = full.resolved[0]
    for key in full.size_key.split("."):
        limit = limit and limit.get(key)
    if not limit or not search.halving or len(search.objective) > 1:  # Halving by one objective would thin the front.
        return [limit]

    def shards(plan: Plan) -> set[str]:
        plan = measuring.narrowed(plan, search)
        return {step.key for step in plan.steps} - {cell["summary_key"] for cell in plan.cells}

    sizes, larger = [limit], shards(full)
    while True:
        aim, most = sizes[0] / search.halving, sizes[0] // 2
        round_sizes = {*(2**power for power in range(3, 32)), *range(50, min(most, 10_000) + 1, 50)}
        near = sorted((n for n in round_sizes if _SMALLEST_STAGE <= n <= most), key=lambda n: abs(math.log(n / aim)))
        tried = ((size, shards(planned(size))) for size in itertools.islice(near, 4))
        if not (found := next(((size, keys) for size, keys in tried if keys < larger), None)):
            return sizes
        sizes.insert(0, found[0])
        larger = found[1]


def _inherited(search: Search, earlier: list[Trial]) -> list[Trial]:
    kept: dict[str, Trial] = {}
    for trial in sorted(earlier, key=lambda trial: -len(trial.stages)):
        if all(values.holds(trial.params[key]) for key, values in search.space.items()):
            kept.setdefault(digest(trial.params), dataclasses.replace(trial, number=len(kept)))
    return list(kept.values())
