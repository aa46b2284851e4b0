"""Which trial goes on to more samples: ASHA with promotions (Li et al., MLSys 2020).

Tune's own ASHA only stops trials, so the first few always run in full, and a short search saves little.
"""

from collections.abc import Sequence

from quintain.db.searches import Stage, Trial, doubted
from quintain.jobs.search.spec import Search


def _ranked(search: Search, trials: Sequence[Trial], rung: int) -> list[Trial]:
    """The trials that have a result at a rung, best first. Those that break a constraint there come last."""
    reached = [trial for trial in trials if len(trial.stages) > rung and trial.state != "failed"]

    def rank(stage: Stage) -> tuple[float, int, float]:
        return search.excess(stage["values"]), doubted(stage), -search.signed_objectives(stage)[0]

    return sorted(reached, key=lambda trial: rank(trial.stages[rung]))


def _waits(trial: Trial, rung: int) -> bool:
    return trial.state == "stopped" and len(trial.stages) == rung + 1


def promotable(search: Search, trials: Sequence[Trial], rungs: int) -> Trial | None:
    """A trial among its rung's best 1/η, unless that many have gone on from it already."""
    for rung in reversed(range(rungs - 1)):
        ranked = _ranked(search, trials, rung)
        places = len(ranked) // search.halving
        gone = sum(len(trial.stages) > rung + 1 or trial.state == "running" for trial in ranked)
        if gone < places and (best := [trial for trial in ranked[:places] if _waits(trial, rung)]):
            return best[0]
    return None


def late_promotion(search: Search, trials: Sequence[Trial], rungs: int) -> Trial | None:
    """Once all else is done: a rung's best that came too late for a place, or with no winner yet the next best."""
    rankings = {rung: _ranked(search, trials, rung) for rung in range(rungs - 1)}
    waiting = [trial for rung, ranked in rankings.items() for trial in ranked[:1] if _waits(trial, rung)]
    if not any(trial.state == "complete" and trial.stages[-1]["feasible"] for trial in trials):
        waiting += [trial for rung in reversed(rankings) for trial in rankings[rung] if _waits(trial, rung)]
    return waiting[0] if waiting else None
