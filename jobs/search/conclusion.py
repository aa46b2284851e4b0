"""The end of a search: the Pareto front, the winner, and how it does on data that the search never saw."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quintain.core import metrics
from quintain.core.errors import QuintainError
from quintain.core.work import Json
from quintain.db.searches import Trial
from quintain.jobs.planning.document import overridden
from quintain.jobs.search import measuring
from quintain.jobs.search.spec import Objective, Search, SearchConfig
from quintain.jobs.search.trial_runner import TrialRunner

_NEVER_PATHS = ("name", "family", "tags", "label", "part")
"""Their values may be spelt like a folder, as in `{path: test, part: test}`."""


def front(search: Search, trials: Sequence[Trial]) -> list[Trial]:
    """The complete, feasible trials that no other beats in every objective, best in the first objective first."""
    fit = [trial for trial in trials if trial.state == "complete" and trial.stages[-1]["feasible"]]
    kept: list[tuple[list[float], Trial]] = []
    for values, trial in sorted(
        ((search.signed_objectives(t.stages[-1]), t) for t in fit), key=lambda x: x[0], reverse=True
    ):
        if not any(other != values and all(map(float.__ge__, other, values)) for other, _ in kept):
            kept.append((values, trial))
    return [trial for _, trial in kept]


def conclude(runner: TrialRunner, trials: Sequence[Trial]) -> Json:
    search = runner.search
    if all(trial.state == "failed" for trial in trials):
        raise QuintainError("Every trial failed." + "".join(f" The last: {trial.error}" for trial in trials[-1:]))
    best = front(search, trials)
    findings: Json = {"objectives": runner.config.objectives, "front": [trial.number for trial in best]}
    if not best:
        verdict = "No complete trial met the constraints, so there is no winner."
        return {**findings, "best": None, "test": None, "campaign": None, "verdict": verdict}

    winner = best[0]
    settings = {"winner": winner.params, "default": search.baseline}
    started = {
        role: runner.start(runner.plan(params, "test"), f"{role} on test", params) for role, params in settings.items()
    }
    cells = {role: runner.finish(campaign) for role, campaign in started.items()}
    differences = [
        _difference(name, objective, cells) for name, objective in zip(search.names, search.objective, strict=True)
    ]
    values = measuring.values_of(search, cells["winner"])
    broken = [each.title for each in search.constraints if each.excess(values[each.title])]
    sentences = [*map(_sentence, differences, search.objective)]
    sentences += [f"On the test data the winner breaks the constraint on {title}." for title in broken]
    value = winner.stages[-1]["values"][search.names[0]]
    return {
        **findings,
        "best": {"number": winner.number, "params": winner.params, "value": value},
        "test": {**started, "differences": differences},
        "campaign": _anchored(overridden(runner.config.campaign, winner.params), runner.config),
        "verdict": " ".join(sentences),
    }


def _anchored(value: Any, config: SearchConfig) -> Any:
    """With the paths made absolute, so that the winner's file runs from any folder."""
    if isinstance(value, dict):
        return {key: item if key in _NEVER_PATHS else _anchored(item, config) for key, item in value.items()}
    if isinstance(value, list):
        return [_anchored(item, config) for item in value]
    paths = {request.partition(":")[2] for request in config.files}
    if isinstance(value, str) and {value, value.rpartition(":")[0]} & paths and not value.startswith("~"):
        return str(Path(config.folder, value))
    return value


def _difference(name: str, objective: Objective, cells: dict[str, list[Json]]) -> Json:
    winner, default = (measuring.read(cells[role], objective, objective.mode == "max") for role in cells)
    shared = sorted(winner.by_sample.keys() & default.by_sample.keys())
    widening = metrics.dependence(
        (row, list(cell["scores"].get(objective.metric, {}).values()))
        for side in cells.values()
        for cell in measuring.in_scope(side, objective)
        for row in cell["metrics"]
        if row["metric"] == objective.metric
    )
    before, after = ([side.by_sample[sample] for sample in shared] for side in (default, winner))
    paired = metrics.difference(name, before, after, widening)
    change = paired.value if shared else winner.value - default.value
    interval = paired.model_dump(include={"metric", "low", "high", "n"})
    return {**interval, "value": change, "winner": winner.value, "default": default.value}


def _sentence(difference: Json, objective: Objective) -> str:
    figures = "On the test data {metric} is {winner:.4g} for the winner and {default:.4g} for the default settings"
    text = figures.format_map(difference)
    if difference["low"] is None:
        return f"{text}. It has no per-sample values to pair, so the difference has no interval."
    text += ", a paired difference of {value:+.4f} [{low:+.4f}, {high:+.4f}], n={n}. ".format_map(difference)
    if difference["low"] <= 0 <= difference["high"]:
        return text + "That is within noise: the search found no setting that is shown to differ."
    return text + ("The winner is better." if objective.sign * difference["value"] > 0 else "The winner is worse.")
