"""One running search: it proposes trials to Tune, records what comes back, and ends with the test."""

import contextlib
import dataclasses
import functools
import math
import time

from quintain.cluster.tuning import Outline, tune_here, tune_on_cluster
from quintain.core.errors import QuintainError
from quintain.core.work import Json
from quintain.db import searches
from quintain.db.database import Unavailable
from quintain.jobs.search import proposals
from quintain.jobs.search.bench import Bench, Halted, Refused
from quintain.jobs.search.verdict import conclude

_INFEASIBLE = -1e12


class Conductor:
    """Its memory is a copy of the table `trials`, of which it is the only writer."""

    def __init__(self, bench: Bench) -> None:
        self.bench, self.search = bench, bench.search
        self.trials = searches.trials_of(bench.database, bench.id)
        self._unfinished = [trial for trial in self.trials if trial["state"] == "running"]
        self._total = self.search.budget + bench.brief["inherited"]
        self._stop: Exception | None = None
        self._began, self._ended_before = time.monotonic(), len(self.trials) - len(self._unfinished)

    def run(self) -> None:
        bench = self.bench
        searches.begin(bench.database, bench.id, f"searching; {self._ended_before} trials are finished already")
        ended = [trial for trial in self.trials if trial["state"] != "running"]
        outline = Outline(
            stages=len(bench.brief["sizes"]),
            factor=self.search.halving or 2,
            parallel=self.search.parallel,
            attempts=bench.settings.attempts,
            past=[[_score(bench, stage) for stage in trial["stages"]] for trial in ended],
        )
        try:
            # A copy of the bench has no open connection, so it can travel to Tune's actors.
            evaluate = functools.partial(_evaluate, dataclasses.replace(bench))
            (tune_here if bench.ask else tune_on_cluster)(self, evaluate, outline)
            if self._stop:
                raise self._stop
            findings = conclude(bench, self.trials)
        except (Unavailable, Halted):
            raise
        except QuintainError as error:
            searches.end(bench.database, bench.id, "failed", str(error))
        else:
            searches.end(bench.database, bench.id, "done", findings["verdict"], findings)

    def propose(self) -> Json | None:
        try:
            self.bench.check()
            if self._stop:
                return None
            trial = self._unfinished.pop(0) if self._unfinished else self._new_trial()
        except (Halted, Unavailable) as error:
            self._stop = error
            return None
        return trial and {"number": trial["number"], "params": trial["params"]}

    def _new_trial(self) -> Json | None:
        if len(self.trials) >= self._total:
            return None
        for params in proposals.candidates(self.search, self.trials):
            with contextlib.suppress(Refused):  # Such as SAT's low above its high. It costs no trial.
                self.bench.plan(params, "validation", self.bench.brief["sizes"][0])
                trial = {"number": len(self.trials), "params": params, "state": "running", "stages": [], "error": None}
                self.trials.append(trial)
                self._save(trial)
                return trial
        self._total = len(self.trials)
        return None

    def record(self, number: int, index: int, result: Json, last: bool) -> None:
        trial = self.trials[number]
        if result.get("halted"):
            self._stop = Halted()
            return
        if result.get("fatal"):  # The trial stays unfinished, like the search.
            self._stop = self._stop or QuintainError(result["error"])
            return
        if "stage" in result:
            trial["stages"][index : index + 1] = [result["stage"]]
            if last:
                trial["state"] = "complete" if len(trial["stages"]) == len(self.bench.brief["sizes"]) else "stopped"
        else:
            trial.update(state="failed", error=result["error"])
        self._save(trial)

    def _save(self, trial: Json) -> None:
        ended = sum(each["state"] != "running" for each in self.trials)
        steps = self._total + 2  # The winner and the baseline are tested last.
        pace = (time.monotonic() - self._began) / (ended - self._ended_before) if ended > self._ended_before else None
        progress = {"steps": steps, "steps_done": ended, "progress": ended / steps}
        searches.save(self.bench.database, self.bench.id, trial, {**progress, "eta": pace and pace * (steps - ended)})


def _score(bench: Bench, stage: Json) -> float:
    """What halving ranks trials by. One that breaks a constraint comes after all that do not."""
    return bench.search.merits(stage)[0] if stage["feasible"] else _INFEASIBLE * (1 + bench.search.excess(stage))


def _evaluate(bench: Bench, trial: Json, index: int) -> tuple[float, Json]:
    result = bench.stage(trial, index)
    return _score(bench, result["stage"]) if "stage" in result else math.nan, result


def conduct(bench: Bench) -> None:
    """Run a search until it ends or is halted."""
    with contextlib.suppress(Halted):
        bench.check()
        Conductor(bench).run()
