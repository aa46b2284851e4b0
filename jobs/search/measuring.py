"""From a campaign's cells to the figures that a search optimises."""

import contextlib
import functools
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quintain.core.errors import QuintainError, SettingError, suggest
from quintain.core.plan import Plan
from quintain.core.spec import read_fraction
from quintain.core.work import Json
from quintain.jobs.planning.sweeps import text
from quintain.jobs.search.spec import Measure, Search


class NoSuchMetric(QuintainError):
    """The search asks for a metric that its cells lack, so no trial can succeed."""


@dataclass(frozen=True)
class Reading:
    value: float
    by_sample: dict[int, float]
    """Empty for a metric that is no mean over samples."""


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
    if failed := [cell for cell in scope if cell["state"] != "done"]:
        raise QuintainError(failed[0]["error"] or "Its campaign did not finish.")
    rivals: dict[str, list[Reading]] = defaultdict(list)
    for cell in scope:
        for found in cell["metrics"]:
            if found["metric"] == measure.metric:
                if found["value"] is None:
                    raise QuintainError(f"No sample counts towards {measure.metric}.")
                place = text({key: value for key, value in cell["coordinates"].items() if key != "attack"})
                rivals[place].append(Reading(found["value"], cell["scores"].get(measure.metric, {})))
    if not rivals:
        known = {found["metric"] for cell in scope for found in cell["metrics"]}
        raise NoSuchMetric(f"The chosen cells have no metric '{measure.metric}'. {suggest(measure.metric, known)}")
    worst = [_combine(readings, min if higher_is_better else max) for readings in rivals.values()]
    means = _combine(worst, statistics.fmean)
    return Reading(statistics.fmean(each.value for each in worst), means.by_sample)


def _combine(readings: list[Reading], merge: Any) -> Reading:
    """Samples count if they count in every reading."""
    samples = functools.reduce(set.intersection, (set(each.by_sample) for each in readings))
    merged = {sample: merge([each.by_sample[sample] for each in readings]) for sample in sorted(samples)}
    return Reading(statistics.fmean(merged.values()) if merged else merge([each.value for each in readings]), merged)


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
