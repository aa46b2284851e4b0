"""The end of a search: the Pareto front, the winner, and how it does on data that the search never saw."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quintain.core import metrics
from quintain.core.campaign import NOTHING
from quintain.core.errors import QuintainError
from quintain.core.work import Json
from quintain.core.worst_case import is_worst_case
from quintain.db.history import formatting
from quintain.db.searches import Stage, Trial, doubted
from quintain.jobs.planning.document import overridden
from quintain.jobs.search import measuring
from quintain.jobs.search.spec import Objective, Search, SearchConfig
from quintain.jobs.search.trial_runner import TrialRunner

_NEVER_PATHS = ("name", "family", "tags", "label", "part")
"""Their values may be spelt like a folder, as in `{path: test, part: test}`."""
_NO_EFFECT = "All trials tied: within this space the settings have no effect"
_DEFAULT_KEPT = ", so the default is kept."
_DEFAULT_WORSE = ". The default is worse, so the first trial stands for them all."


def front(search: Search, trials: Sequence[Trial]) -> list[Trial]:
    """The complete, feasible trials in least doubt that no other beats in every objective, best in the first first."""
    fit = [trial for trial in trials if trial.state == "complete" and trial.stages[-1]["feasible"]]
    fewest = min((doubted(trial.stages[-1]) for trial in fit), default=0)
    fit = [trial for trial in fit if doubted(trial.stages[-1]) == fewest]
    kept: list[tuple[list[float], Trial]] = []
    for values, trial in sorted(
        ((search.signed_objectives(t.stages[-1]), t) for t in fit), key=lambda x: x[0], reverse=True
    ):
        if not any(other != values and all(map(float.__ge__, other, values)) for other, _ in kept):
            kept.append((values, trial))
    return [trial for _, trial in kept]


def _all_tie(search: Search, trials: Sequence[Trial]) -> bool:
    """Whether several settings were tried, and at each stage all gave the same objectives."""
    scored = [trial for trial in trials if trial.stages]
    seen = {(rung, *search.signed_objectives(stage)) for trial in scored for rung, stage in enumerate(trial.stages)}
    return any(trial.params != scored[0].params for trial in scored) and len(seen) == len({each[0] for each in seen})


def _default_if_no_worse(runner: TrialRunner, tie: Stage) -> Stage | None:
    """The default's own result on the validation data. It may lie outside the space that was searched."""
    search, size = runner.search, runner.config.sizes[-1]
    plan = measuring.narrowed(runner.plan(search.baseline, "validation", size), search)
    campaign = runner.start(plan, "default on validation", search.baseline)
    stage = runner.measure({"number": 0, "size": size, "campaign": campaign}).get("stage")
    no_worse = stage and all(map(float.__ge__, search.signed_objectives(stage), search.signed_objectives(tie)))
    return stage if stage and no_worse and stage["feasible"] and len(stage["doubts"]) <= len(tie["doubts"]) else None


def conclude(runner: TrialRunner, trials: Sequence[Trial]) -> Json:
    search = runner.search
    if all(trial.state == "failed" for trial in trials):
        raise QuintainError("Every trial failed." + "".join(f" The last: {trial.error}" for trial in trials[-1:]))
    best = front(search, trials)
    findings: Json = {"objectives": runner.config.objectives, "front": [trial.number for trial in best]}
    if not best:
        verdict = "No complete trial met the constraints, so there is no winner."
        return {**findings, "best": None, "test": None, "campaign": None, "verdict": verdict}

    tied, number, params, stage = _all_tie(search, trials), best[0].number, best[0].params, best[0].stages[-1]
    default = _default_if_no_worse(runner, stage) if tied else None
    chosen = {"number": None, "params": search.baseline} if default else {"number": number, "params": params}
    settings = {"winner": search.baseline if default else params, "default": search.baseline}
    started = {
        role: runner.start(runner.plan(params, "test"), f"{role} on test", params) for role, params in settings.items()
    }
    cells = {role: runner.finish(campaign) for role, campaign in started.items()}
    differences = [
        _difference(name, objective, cells) for name, objective in zip(search.names, search.objective, strict=True)
    ]
    values = measuring.values_of(search, cells["winner"])
    broken = [each.title for each in search.constraints if each.excess(values[each.title])]
    sentences = [_NO_EFFECT + (_DEFAULT_KEPT if default else _DEFAULT_WORSE)] * tied
    sentences += [] if default else map(_sentence, differences, search.objective)
    sentences += [f"On the test data the winner breaks the constraint on {title}." for title in broken]
    doubts = measuring.doubts_of(search, cells["winner"])
    sentences += [f"In doubt: {doubt}" for doubt in doubts]
    value = (default or stage)["values"][search.names[0]]
    return {
        **findings,
        "best": {**chosen, "value": value},
        "test": {**started, "differences": differences},
        "campaign": _anchored(overridden(runner.config.campaign, settings["winner"]), runner.config),
        "doubts": doubts,
        "verdict": " ".join(sentences),
    }


def _anchored(value: Any, config: SearchConfig) -> Any:
    """With the paths made absolute, so that the winner's file runs from any folder."""
    if isinstance(value, dict):
        return {key: item if key in _NEVER_PATHS else _anchored(item, config) for key, item in value.items()}
    if isinstance(value, list):
        return [_anchored(item, config) for item in value]
    paths = {request.partition(":")[2] for request in config.files}
    relative = isinstance(value, str) and not value.startswith("~") and "://" not in value
    if relative and {value, value.rpartition(":")[0]} & paths:
        return str(Path(config.folder, value))
    return value


def _difference(name: str, objective: Objective, cells: dict[str, list[Json]]) -> Json:
    winner, default = (measuring.read(cells[role], objective, objective.mode == "max") for role in cells)
    shared = sorted(winner.by_sample.keys() & default.by_sample.keys())
    measured = [
        (row, list(cell["scores"].get(objective.metric, {}).values()))
        for side in cells.values()
        for cell in measuring.in_scope(side, objective)
        for row in cell["metrics"]
        if row["metric"] == objective.metric
    ]
    before, after = ([side.by_sample[sample] for sample in shared] for side in (default, winner))
    paired = metrics.difference(name, before, after, metrics.dependence(measured))
    change = paired.value if shared else winner.value - default.value
    interval = paired.model_dump(include={"metric", "low", "high", "n"}) | {"unit": measured[0][0]["unit"]}
    found = {**interval, "value": change, "winner": winner.value, "default": default.value, "attacks": winner.attacks}
    ahead = winner if objective.sign * (change or 0) > 0 else default
    return found | {"doubted": bool(ahead.doubts), "worst_case": _beyond(objective, winner, cells["winner"])}


def _beyond(objective: Objective, own: measuring.Reading, cells: list[Json]) -> float | None:
    """The worst case over all of the campaign's attacks, where the objective reads only some."""
    where = {key: value for key, value in objective.where.items() if key != "attack"}
    with contextlib.suppress(QuintainError):  # The others failed.
        whole = measuring.read(cells, objective.replace(where=where), objective.mode == "max")
        if not any(map(is_worst_case, own.attacks)) and set(whole.attacks) - set(own.attacks):
            return whole.value
    return None


def _sentence(difference: Json, objective: Objective) -> str:
    attacks = [each for each in difference["attacks"] if each != NOTHING]
    several = attacks[1:] or any(map(is_worst_case, attacks))
    under = " in the worst case over its attacks" if several else f" under {attacks[0]}" if attacks else ""
    shown = {key: formatting.number(difference["unit"], difference[key]) for key in ("winner", "default", "worst_case")}
    text = f"On the test data, the {formatting.words(difference['metric'])}{under}"
    text += " is {winner} for the winner and {default} for the default settings".format_map(shown)
    if difference["low"] is None:
        text += ". It has no per-sample values to pair, so the difference has no interval."
    else:
        text += f", a paired difference of {formatting.figure(difference, signed=True)} (n = {difference['n']:,}). "
        if difference["low"] <= 0 <= difference["high"]:
            text += "That is within noise: the search found no setting that is shown to differ."
        elif difference["doubted"]:
            text += "The figure that is ahead is in doubt, so the difference shows nothing."
        else:
            text += "The winner is better." if objective.sign * difference["value"] > 0 else "The winner is worse."
    if difference["worst_case"] is not None:
        text += f" Over all of the campaign's attacks, the winner's worst case is {shown['worst_case']}."
    return text
