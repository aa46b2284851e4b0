"""The planner: from a campaign file's content to steps and cells, or to a message that says what is wrong."""

import contextlib
import dataclasses
import hashlib
import re
import typing
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from quintain.core import registry, session, versions
from quintain.core.campaign import Campaign, Cell
from quintain.core.errors import QuintainError, SettingError, blame, require_extra, suggest
from quintain.core.files import Code, Fetcher, Files, Shipment
from quintain.core.folders import Folder, Unshipped
from quintain.core.keys import key_of
from quintain.core.plan import Plan, PlannedCell, PlannedStep, PlanReply, PlanRequest, Shipped, WantedImages
from quintain.core.steps import Model, Needs, OptionalRef, Ref, Step
from quintain.core.usercode import installed
from quintain.core.work import Json
from quintain.jobs.planning import sweeps
from quintain.jobs.planning.input_cache import InputCache

MAX_STEPS = 200_000
_COUNTED_PAST = 1_000


class _Wanted(Exception):
    """The client has yet to ship some files."""


class _Full(Exception):
    """A planner has as many steps as it takes."""


class _Steps:
    def __init__(self, fetcher: Fetcher, most: int, gpu: bool) -> None:
        self._fetcher, self._most, self.gpu = fetcher, most, gpu
        self.steps: dict[str, PlannedStep | None] = {}
        self.notes: dict[str, None] = {}
        self.seed = 0

    def fetch(self, files: Files) -> Path:
        return self._fetcher.fetch(files)

    def folder(self, files: Files) -> Folder:
        return self._fetcher.folder(files)

    def note(self, text: str) -> None:
        self.notes[text] = None

    def add(self, step: Step, title: str, needs: Needs | None = None) -> Ref:
        key = self._key(step)
        if key not in self.steps:
            if len(self.steps) >= self._most:
                raise _Full
            self.steps[key] = self._planned(key, title, step, needs or Needs())
        return Ref(key=key)

    def cells(self, campaigns: list[tuple[Campaign, Json]]) -> list[tuple[Cell, Json]]:
        cells = []
        for campaign, swept in campaigns:
            self.seed = campaign.seed
            cells += [(cell, swept) for cell in campaign.expand(self)]
        return cells

    def _key(self, step: Step) -> str:
        return key_of(step)

    def _planned(self, key: str, title: str, step: Step, needs: Needs) -> PlannedStep | None:
        parts = list(step.walk())
        reads = tuple(dict.fromkeys(part.key for part in parts if isinstance(part, Ref)))
        required = {part.key for part in parts if isinstance(part, Ref) and not isinstance(part, OptionalRef)}
        optional = tuple(read for read in reads if read not in required)
        models = tuple(dict.fromkeys(key_of(part) for part in parts if isinstance(part, Model)))
        service = next((part.service for part in parts if isinstance(part, Model) and part.service), None)
        own = {"reads": reads, "optional": optional, "models": models, "needs": needs, "service": service}
        return PlannedStep(key=key, title=title, spec=step.dump(), queries=service and step.most_queries, **own)


class _Count(_Steps):
    """Only tells steps apart, which takes a fraction of the time."""

    def _key(self, step: Step) -> str:
        return hashlib.sha256(step.model_dump_json().encode()).hexdigest()

    def _planned(self, key: str, title: str, step: Step, needs: Needs) -> None:
        return None


def _expand(
    campaigns: list[tuple[Campaign, Json]], fetcher: Fetcher, gpu: bool
) -> tuple[_Steps, list[tuple[Cell, Json]]]:
    """Planning up to the limit takes a minute, so a large campaign's steps are counted first."""
    with contextlib.suppress(_Full):
        return (steps := _Steps(fetcher, _COUNTED_PAST, gpu)), steps.cells(campaigns)
    try:
        _Count(fetcher, MAX_STEPS, gpu).cells(campaigns)
        return (steps := _Steps(fetcher, MAX_STEPS, gpu)), steps.cells(campaigns)
    except _Full:
        raise QuintainError(f"A campaign may have at most {MAX_STEPS:,} steps. Split it, or raise `shard`.") from None


def plan(request: PlanRequest, inputs: InputCache) -> PlanReply:
    """Call it in a session, which runs the user's code."""
    reply = PlanReply()
    with inputs.planning() as wanted, contextlib.suppress(Unshipped):
        reply = _reply(request, inputs)
    if wanted and not reply.error:
        return PlanReply(images=tuple(WantedImages(files=files, rows=tuple(rows)) for files, rows in wanted.items()))
    learnt = session.current().learnt()
    watched = {
        name: learnt[each["manifest"]].dump() for name, each in request.files.items() if each.get("manifest") in learnt
    }
    return reply.replace(plan=reply.plan and _with_files(reply.plan, request.files, watched), watched=watched)


def _with_files(plan: Plan, shipped: Shipped, watched: Shipped) -> Plan:
    """The record of a campaign names its Python files with all that they depend on, so that it can run again."""
    replaced = {shipped[name]["manifest"]: files for name, files in watched.items()}

    def complete(value: Any) -> Any:
        if isinstance(value, dict):
            own = isinstance(value.get("manifest"), str) and replaced.get(value["manifest"])
            return own or {key: complete(item) for key, item in value.items()}
        return [*map(complete, value)] if isinstance(value, list) else value

    inputs = {name: files["manifest"] for name, files in (shipped | watched).items() if "manifest" in files}
    resolved = [*map(complete, plan.resolved)] if watched else plan.resolved
    return plan.replace(resolved=resolved, provenance={**plan.provenance, "inputs": inputs})


def _reply(request: PlanRequest, fetcher: Fetcher) -> PlanReply:
    shipment = Shipment(request.files)
    origins: dict[str, list[int | None]] = {}
    try:
        return PlanReply(plan=_plan(request, shipment, fetcher, origins))
    except _Wanted:
        return PlanReply(wanted=tuple(dict.fromkeys(shipment.wanted)))
    except ValidationError as error:
        # A list whose only entry is wrong is also reported as too short, which would mislead.
        causes = [each for each in error.errors() if each["type"] != "too_short"] or error.errors()
        return PlanReply(error="\n".join(dict.fromkeys(_as_written(explain(each), origins) for each in causes)))
    except QuintainError as error:
        return PlanReply(error=_as_written(str(error), origins))


def _plan(request: PlanRequest, shipment: Shipment, fetcher: Fetcher, origins: dict[str, list[int | None]]) -> Plan:
    content = request.document
    plugins, family = _plugins(content, shipment), _family(content)
    lists = [name for name, field in family.model_fields.items() if typing.get_origin(field.annotation) is tuple]
    variants, found = sweeps.expand(content, lists)
    origins.update(found)
    campaigns = [(family.model_validate(variant, context=shipment), swept) for variant, swept in variants]
    if shipment.wanted:
        raise _Wanted

    first = campaigns[0][0]
    gpu = request.gpu if first.execution.device == "auto" else first.execution.device == "cuda"
    steps, cells = _expand(campaigns, fetcher, gpu)
    if any((c.name, c.priority, c.execution) != (first.name, first.priority, first.execution) for c, _ in campaigns):
        raise QuintainError("`name`, `priority` and `execution` cannot be swept.")
    submission = dataclasses.replace(request.submission, installed=dict(installed.digests))
    return Plan(
        name=first.name,
        family=first.family,
        headline=first.headline,
        size_key=first.size_key,
        roles=first.roles,
        priority=first.priority,
        document=content,
        resolved=tuple(campaign.dump() | {"plugins": [code.dump() for code in plugins]} for campaign, _ in campaigns),
        provenance={"versions": versions.installed(), "submission": dataclasses.asdict(submission)},
        steps=tuple(filter(None, steps.steps.values())),
        cells=tuple(_cell_rows(cells)),
        notes=tuple(steps.notes),
    )


def _plugins(content: Json, shipment: Shipment) -> list[Code]:
    """Register the methods of a campaign's plug-in files, and of no other campaign's."""
    listed = content.get("plugins") or []
    try:
        plugins = TypeAdapter(tuple[Code, ...]).validate_python(
            [listed] if isinstance(listed, str) else listed, context=shipment
        )
    except ValidationError as error:
        raise SettingError("plugins", explain(error.errors()[0])) from error
    if shipment.wanted:
        raise _Wanted
    try:
        with blame("plugins"):
            registry.activate([session.current().run_plugin(code) for code in dict.fromkeys(plugins)])
    except QuintainError:
        raise
    except Exception as error:
        raise SettingError("plugins", f"importing raised {type(error).__name__}: {error}") from error
    return [*map(session.current().seal, dict.fromkeys(plugins))]


def _family(content: Json) -> type[Campaign]:
    name = content.get("family")
    try:
        family: type[Campaign] = registry.find("family", str(name))
    except ValueError:
        problem = "is missing." if name is None else f"unknown family '{name}'."
        known = (each.registered for each in registry.everything("family"))
        raise SettingError("family", f"{problem} {suggest(str(name), known)}") from None
    require_extra(family.registered)  # A built-in family's libraries are the extra of its name.
    return family


def _cell_rows(cells: list[tuple[Cell, Json]]) -> list[PlannedCell]:
    rows: list[PlannedCell] = [
        {
            "coordinates": {**cell.coordinates, **swept},
            "knowledge": cell.knowledge,
            "params": cell.params,
            "summary_key": cell.summary.key,
            "sample_keys": [ref.key for ref in cell.samples],
        }
        for cell, swept in cells
    ]
    # A coordinate is a column, so it holds numbers in every cell or text in every cell.
    places = [row["coordinates"] for row in rows]
    textual = {key for place in places for key, value in place.items() if type(value) not in (int, float)}
    for place in places:
        place.update({key: sweeps.text(place[key]) for key in textual & place.keys()})
    return rows


def explain(error: Any) -> str:
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"]).lstrip(".")
    if error["type"] == "value_error":
        problem = str(error["ctx"]["error"])
    elif error["type"] == "missing":
        problem = "is missing."
    elif error["type"] == "too_short":
        problem = "needs at least one entry."
    else:
        expected = re.sub(r"dictionary or instance of \w+", "mapping", error["msg"].removeprefix("Input "))
        problem = f"{expected}, not {sweeps.text(error['input'])[:60]}."
    return f"{key}: {problem}" if key else problem


def _as_written(message: str, origins: dict[str, list[int | None]]) -> str:
    """Point at the entry in the file, where a sweep has made several from it."""
    match = re.match(r"(\w+)\[(\d+)\]", message)
    if not match or int(match[2]) >= len(origins.get(match[1], [])):
        return message
    index = origins[match[1]][int(match[2])]
    return match[1] + ("" if index is None else f"[{index}]") + message[match.end() :]
