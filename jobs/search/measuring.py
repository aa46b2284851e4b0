"""From a campaign's cells to the figures that a search optimises."""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quintain.core import doubts
from quintain.core.errors import QuintainError, SettingError, suggest
from quintain.core.plan import Plan
from quintain.core.spec import read_fraction
from quintain.core.work import Json
from quintain.core.worst_case import is_worst_case, own_threat, worst_scores
from quintain.jobs.planning.sweeps import text
from quintain.jobs.search.spec import Measure, Search


class NoSuchMetric(QuintainError):
    """The search asks for a metric that its cells lack, so no trial can succeed."""


@dataclass(frozen=True)
class Reading:
    value: float
    by_sample: dict[int, float]
    """Empty for a metric that is no mean over samples."""
    doubts: tuple[str, ...] = ()
    attacks: tuple[str, ...] = ()
    """The labels of the cells that it is the worst of."""


def in_scope(cells: Sequence[Mapping[str, Any]], measure: Measure) -> list[Any]:
    def chosen(value: Any, wanted: Any) -> bool:
        if isinstance(wanted, list):
            return any(chosen(value, each) for each in wanted)
        with contextlib.suppress(ValueError):
            if value == read_fraction(wanted):
                return True
        return value in (wanted, text(wanted))

    return [
        cell
        for cell in cells
        if all(chosen(cell["coordinates"].get(key), wanted) for key, wanted in measure.where.items())
    ]


def check_scopes(search: Search, cells: Sequence[Mapping[str, Any]]) -> None:
    """Refuse a `where` that names something that the campaign does not have."""
    for key, measure in search.measures.items():
        for axis, wanted in measure.where.items():
            if axis not in cells[0]["coordinates"]:
                raise SettingError(key, f"'{axis}' is no coordinate. {suggest(axis, cells[0]['coordinates'])}")
            known = {text(cell["coordinates"].get(axis)) for cell in cells}
            for value in wanted if isinstance(wanted, list) else [wanted]:
                if not in_scope(cells, Measure(metric="", where={axis: value})):
                    raise SettingError(key, f"no cell has the {axis} '{text(value)}'. {suggest(text(value), known)}")
        if not in_scope(cells, measure):
            raise SettingError(key, "no cell has all of these coordinates.")


def narrowed(plan: Plan, search: Search) -> Plan:
    """The plan of the cells that the search reads."""
    return plan.only(cell for cell in plan.cells if any(in_scope([cell], each) for each in search.measures.values()))


def read(cells: Sequence[Json], measure: Measure, higher_is_better: bool) -> Reading:
    """The worst case over attacks, sample by sample where the cells have `scores`, then the mean over the rest."""
    scope = in_scope(cells, measure)
    groups: dict[str, list[Json]] = defaultdict(list)
    for cell in scope:
        if cell["state"] != "done" or any(found["metric"] == measure.metric for found in cell["metrics"]):
            place = {key: value for key, value in cell["coordinates"].items() if key != "attack"}
            groups[text([place, own_threat(cell["params"])])].append(cell)
    if not groups:
        known = {found["metric"] for cell in scope for found in cell["metrics"]}
        raise NoSuchMetric(f"The chosen cells have no metric '{measure.metric}'. {suggest(measure.metric, known)}")
    first = min(_precedence(cell) for group in groups.values() for cell in group)
    chosen = ([cell for cell in group if _precedence(cell) == first] for group in groups.values())
    worst = [_worst(group, measure.metric, higher_is_better) for group in chosen if group]
    samples = sorted(set.intersection(*(set(each.by_sample) for each in worst)))
    means = {sample: statistics.fmean(each.by_sample[sample] for each in worst) for sample in samples}
    found = (dict.fromkeys(item for each in worst for item in getattr(each, key)) for key in ("doubts", "attacks"))
    return Reading(statistics.fmean(each.value for each in worst), means, *map(tuple, found))


def _precedence(cell: Json) -> int:
    """Attacks under the campaign's threat are read; only failing those, others; and only failing those, `none`."""
    return 2 if cell["params"].get("attack", {}).get("name") == "none" else bool(own_threat(cell["params"]))


def _worst(cells: list[Json], metric: str, higher_is_better: bool) -> Reading:
    readings = [
        Reading(found["value"], cell["scores"].get(metric, {}))
        for cell in cells
        for found in cell["metrics"]
        if found["metric"] == metric and found["value"] is not None
    ]
    if not readings:
        failures = (cell["error"] or "Its campaign did not finish." for cell in cells if cell["state"] != "done")
        raise QuintainError(next(failures, f"No sample counts towards {metric}."))
    labels = [str(cell["coordinates"].get("attack", "")) for cell in cells]
    members = [
        doubts.CellDoubts(is_worst_case(label), cell["state"] == "done", cell["doubts"] or ())
        for label, cell in zip(labels, cells, strict=True)
    ]
    behind = tuple(doubts.about(metric, doubts.of_worst_case(members))), tuple(filter(None, labels))
    # The defender's worst is the same whether the search tunes a defense or an attack.
    better = next(found["better"] for cell in cells for found in cell["metrics"] if found["metric"] == metric)
    higher_is_better = better == "higher" if better else higher_is_better
    if not all(each.by_sample for each in readings):
        return Reading((min if higher_is_better else max)(each.value for each in readings), {}, *behind)
    scores = worst_scores((each.by_sample for each in readings), higher_is_better)
    return Reading(statistics.fmean(scores.values()), scores, *behind)


def values_of(search: Search, cells: Sequence[Json]) -> dict[str, float]:
    """Each objective and each constraint, by name."""
    values = {
        name: read(cells, objective, objective.mode == "max").value
        for name, objective in zip(search.names, search.objective, strict=True)
    }
    for constraint in search.constraints:
        value = read(cells, constraint, constraint.max is None).value
        reference = constraint.reference
        values[constraint.title] = read(cells, reference, True).value - value if reference else value
    return values


def doubts_of(search: Search, cells: Sequence[Json]) -> list[str]:
    """Those about any objective or constraint."""
    readings = (read(cells, measure, True) for measure in (*search.objective, *search.constraints))
    return list(dict.fromkeys(doubt for reading in readings for doubt in reading.doubts))
